#pragma once

#include <optional>
#include <span>
#include <vector>

#include <lockstep/comm/core/combine.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/index_range.h>

namespace lockstep::detail {

/// The step of a reduction that is between the ranks of one node. Each has a *lane* of the array,
/// and reduces that part of all their copies, in rank order.
///
/// Copies that lie in shared memory are read and written where they are, so neighbours may still be
/// at it until the node's next barrier. Others pass through the scratch, a little at a time.
class NodeReduction {
 public:
  /// `flat` is contiguous. `scales` has a factor for each neighbour's values.
  NodeReduction(GroupState&, Array flat, const std::optional<Placement>&,
                std::vector<double> scales, Formula);

  /// Even lanes for the first `count` neighbours, and empty ones for the rest.
  std::vector<IndexRange> even_lanes(std::size_t count) const;

  // All neighbours make these calls together, with a lane for each.
  /// Leaves the reduction in the copy of `root`, or with none in every copy.
  void reduce_in_place(std::optional<std::size_t> root) const;
  /// Writes the reduction of this rank's lane to `result`, which may be that lane.
  void reduce_lanes(std::span<const IndexRange> lanes, std::byte* result) const;
  /// Copies each neighbour's lane to the others.
  void share_lanes(std::span<const IndexRange> lanes) const;

  /// Whether this rank can reach every copy, and so may make the next two calls when it likes.
  bool is_direct() const { return !copies_.empty(); }
  void reduce_directly(IndexRange, std::span<std::byte* const> results) const;
  void share_directly(IndexRange) const;

 private:
  std::size_t bytes(std::int64_t elements) const;
  std::byte* own(IndexRange part) const { return flat_.data<std::byte>() + bytes(part.begin); }
  /// Where neighbour `owner` leaves values that belong to `lane`.
  std::byte* slot(std::size_t owner, std::size_t lane) const;
  template <class Round>
  void in_rounds(std::span<const IndexRange> lanes, const Round&) const;
  void reduce_through_slots(std::span<const IndexRange> parts, std::byte* result) const;
  void take_results(std::span<const IndexRange> parts) const;

  NodeGroup& node_;
  Array flat_;
  std::vector<std::byte*> copies_;  ///< Of each neighbour, if this rank can reach them.
  std::vector<double> scales_;
  Formula formula_;
  std::size_t slot_bytes_;
};

}  // namespace lockstep::detail
