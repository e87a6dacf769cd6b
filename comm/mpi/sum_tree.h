// Who adds what, when nodes sum an array between them.
#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/comm/core/index_range.h>

namespace lockstep::detail {

/// A tree over any number of nodes. The members of a branch hold its sum between them, each an
/// equal share. Going up a level, a few branches join, and their members trade until each holds its
/// smaller share of the joint sum. So a node sends its array about once, to few peers.
///
/// Every element is added in the order of the tree, whichever node does it. Its bits therefore do
/// not depend on the array's length, or on its place in the array.
class SumTree {
 public:
  struct Share {
    int node;
    IndexRange part;
  };
  /// What one node does at one level. To share the result, it does the same backwards.
  struct Level {
    IndexRange kept;
    std::vector<Share> sent;  ///< What it held and others keep.
    /// For each branch, in order, who holds `kept`. The node itself may be among them.
    std::vector<std::vector<Share>> terms;
    std::size_t own_branch = 0;
  };

  /// At most `fan_in` branches join at a level.
  SumTree(int nodes, int fan_in);

  int height() const { return static_cast<int>(fans_.size()); }
  /// The fewest parts that the first level cuts an array into.
  int first_cut() const;
  /// From the leaves up. Empty legs are left out.
  std::vector<Level> route(int node, std::int64_t length) const;
  /// What a node holds of the whole sum.
  IndexRange share_at_root(int node, std::int64_t length) const;

 private:
  int nodes_;
  std::vector<int> fans_;  ///< How many branches join at each level, from the root down.
};

}  // namespace lockstep::detail
