// The inter-node step of a reduction. tree_reduction.cpp explains the algorithm.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/comm/core/combine.h>
#include <lockstep/comm/core/index_range.h>

namespace lockstep::detail {

class MpiLink;
class NodeGroup;

/// This rank's slice of one array, which it reduces with the other ranks of its rail.
struct RailSlice {
  Array values;  ///< Flat and contiguous.
  Formula formula;
  std::optional<Dtype> travels_as;
  // Each hook may be empty. They get one chunk at a time, while other chunks are on the wire.
  std::function<void(IndexRange)> before_sending;
  std::function<void(IndexRange)> on_arrival;
};

/// Reduces the slices in place. They are empty on a rank that is in no rail.
void tree_all_reduce(MpiLink&, const NodeGroup&, std::span<const RailSlice>);
/// The first half of that, which leaves each node with a share of every chunk.
void tree_reduce_scatter(MpiLink&, const NodeGroup&, const RailSlice&);
/// The chunks of such a slice. Each but the last divides evenly among the nodes.
std::vector<IndexRange> chunks_of(const MpiLink&, const NodeGroup&, std::int64_t length, Dtype);
/// Follows tree_reduce_scatter() of an array of `length` elements, on every rank. Sends the shares
/// from `own_slice` to the ranks that want them: rank r gets the elements wanted[r] in its
/// `result`.
void deliver_shares(MpiLink&, const NodeGroup&, const Array& own_slice, std::int64_t length,
                    std::span<const IndexRange> wanted, const Array& result);

/// The schedule of the reduce-scatter: which node sends and adds which elements at each level.
class SumTree {
 public:
  struct Share {
    int node;
    IndexRange part;
  };
  /// What one node does at one level. In the all-gather, it does the same backwards.
  struct Level {
    IndexRange kept;          ///< The elements that it reduces.
    std::vector<Share> sent;  ///< The elements that it held and that other nodes now keep.
    /// For each branch, in order, the nodes that hold `kept`. The node itself may be among them.
    std::vector<std::vector<Share>> terms;
    std::size_t own_branch = 0;
  };

  /// At most `fan_in` branches join at a level.
  SumTree(int nodes, int fan_in);

  int height() const { return static_cast<int>(fans_.size()); }
  /// The fewest parts that the first level cuts an array into.
  int first_cut() const;
  /// A node's levels, from the leaves up. Empty shares are left out.
  std::vector<Level> route(int node, std::int64_t length) const;

 private:
  int nodes_;
  std::vector<int> fans_;  ///< How many branches join at each level, from the root down.
};

}  // namespace lockstep::detail
