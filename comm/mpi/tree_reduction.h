#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/mpi/link.h>
#include <lockstep/comm/mpi/piece.h>

namespace lockstep::detail {

/// This rank's lane of one array, which it reduces with the same lane of the other nodes.
struct Lane {
  Array values;  ///< Flat and contiguous.
  Formula formula;
  std::optional<Dtype> travels_as;
  // Each may be empty. They get one part of the values at a time, while others are on the wire.
  std::function<void(IndexRange)> before_sending;
  std::function<void(IndexRange)> on_arrival;
};

/// The step of a reduction that is between nodes. Lanes are cut into pieces, which follow each
/// other through the levels of a SumTree, so the link is busy both ways while some are being added.
class NetworkReduction {
 public:
  explicit NetworkReduction(GroupState&);

  /// Reduces the lanes in place. They are empty on a rank that has none.
  void all_reduce(std::span<const Lane> lanes) { run(lanes, 2 * tree_.height()); }
  /// Half of that: each node is left with a share of every piece. Call deliver() next.
  void reduce_scatter(const Lane& lane) { run({&lane, 1}, tree_.height()); }
  /// For every rank. Gives rank r the part wanted[r] of an array of `length`, in its `result`.
  void deliver(const Array& own_lane, std::int64_t length, std::span<const IndexRange> wanted,
               const Array& result);

 private:
  struct Journey {
    const Lane* lane;
    IndexRange part;
    std::optional<Piece> piece;
    std::size_t transfers = 0;  ///< How many must have ended before its next step.
  };

  std::vector<IndexRange> cut(std::int64_t length, Packing) const;
  void run(std::span<const Lane>, int trades);
  void set_out(Journey&);
  void advance(Journey&, int step, int trades);
  void send(int rank, const Array&);
  void receive(int rank, const Array&);

  Link& link_;
  const NodeGroup& node_;
  SumTree tree_;
  std::size_t message_bytes_;
  std::span<const int> ranks_;  ///< Of this rank's lane.
  int own_node_ = 0;
  std::map<std::int64_t, std::vector<SumTree::Level>> routes_;  ///< By the units of a piece.
  Transfers transfers_;
};

}  // namespace lockstep::detail
