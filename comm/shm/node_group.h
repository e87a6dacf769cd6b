// Collectives between the ranks of one node, through shared memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/comm/core/combine.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/comm/core/transport.h>
#include <lockstep/comm/shm/shared_memory.h>

namespace lockstep::detail {

/// Where an array lies in memory from NodeGroup::allocate().
struct Placement {
  std::shared_ptr<SharedMemory> memory;
  std::uint64_t allocation;  ///< Identifies the allocation, alike on all local ranks.
  std::size_t offset;        ///< In bytes, within this rank's part.
};

/// The node-local group: the ranks of a group that share memory with this one. A rank that shares
/// none is a node of its own, so MPI alone is just the layout in which every node has one rank.
class NodeGroup {
 public:
  /// Each rank's part of the control block holds its barrier count, descriptors and scratch buffer.
  static std::size_t control_block_bytes(std::size_t scratch_bytes);

  /// `leaders` has, for each rank of the group, the lowest rank of its node.
  NodeGroup(Link&, std::span<const int> leaders, std::shared_ptr<SharedMemory> control_block);

  std::size_t size() const { return local_ranks_.size(); }
  std::size_t index() const { return index_; }  ///< This rank's place among the local ranks.
  int node_count() const { return node_count_; }
  int node_index() const { return node_index_; }  ///< This node's place in each rail.

  /// Rail i is local rank i of every node. There are as many as the smallest node has ranks.
  std::size_t rail_count() const { return rails_.size(); }
  /// Whether all nodes have equally many ranks, so that each rank is in a rail.
  bool is_uniform() const { return std::ssize(rails_) * node_count_ == link_.size(); }
  std::span<const int> rail(std::size_t index) const { return rails_[index]; }

  /// Waits for the local ranks, and sees all that they wrote before it.
  void barrier();
  /// A barrier that also returns each local rank's descriptor. The next call overwrites them.
  std::span<const CallDescriptor> exchange_descriptors(const CallDescriptor&);
  /// parts[i] are contiguous arrays whose values only local rank i has. It gives them to all.
  void all_gather(std::span<const std::vector<Array>> parts);

  std::byte* scratch(std::size_t local_rank) const;
  std::size_t scratch_bytes() const { return link_.options().chunk_bytes; }

  /// A step of a collective. Returns null if no memory can be shared.
  std::shared_ptr<SharedMemory> allocate(std::size_t bytes);
  std::optional<Placement> locate(const Array&) const;

 private:
  struct RankSlot;
  struct Allocation {
    std::weak_ptr<SharedMemory> memory;
    std::uint64_t number;
  };

  RankSlot& rank_slot(std::size_t local_rank) const;

  Link& link_;
  std::shared_ptr<SharedMemory> control_block_;
  std::vector<int> local_ranks_;
  std::size_t index_ = 0;
  int node_count_ = 0;
  int node_index_ = 0;
  std::vector<std::vector<int>> rails_;
  std::uint64_t barriers_ = 0;
  std::vector<CallDescriptor> descriptors_;
  std::vector<Allocation> allocations_;
};

/// The intra-node step of a reduction of one array. Each local rank owns a slice of the array, and
/// reduces that slice of all their copies, in rank order.
///
/// Copies that lie in shared memory are read and written in place, so other ranks may still be
/// using them until the node's next barrier. Other copies pass through the scratch buffers.
class NodeReduction {
 public:
  /// `flat` is contiguous. `scales` has a factor for each local rank's values.
  NodeReduction(NodeGroup&, Array flat, const std::optional<Placement>&, std::vector<double> scales,
                Formula);

  /// Even slices for the first `count` local ranks, and empty ones for the rest.
  std::vector<IndexRange> even_slices(std::size_t count) const;

  // All local ranks make these calls together, with a slice for each.
  /// Leaves the reduction in the copy of `root`, or in every copy if there is no root.
  void reduce_in_place(std::optional<std::size_t> root) const;
  /// Writes the reduction of this rank's slice to `result`, which may be that slice.
  void reduce_scatter(std::span<const IndexRange> slices, std::byte* result) const;
  /// Copies each local rank's slice to the others.
  void all_gather(std::span<const IndexRange> slices) const;

  /// Whether this rank can address every copy, and so may make the next two calls by itself.
  bool is_direct() const { return !copies_.empty(); }
  void reduce_directly(IndexRange, std::span<std::byte* const> results) const;
  void share_directly(IndexRange) const;

 private:
  std::size_t bytes(std::int64_t elements) const;
  std::byte* own(IndexRange part) const { return flat_.data<std::byte>() + bytes(part.begin); }
  /// Where local rank `owner` leaves its values of the slice of local rank `reducer`.
  std::byte* slot(std::size_t owner, std::size_t reducer) const;
  template <class Round>
  void in_rounds(std::span<const IndexRange> slices, const Round&) const;
  void reduce_through_slots(std::span<const IndexRange> parts, std::byte* result) const;
  void take_results(std::span<const IndexRange> parts) const;

  NodeGroup& node_;
  Array flat_;
  std::vector<std::byte*> copies_;  ///< Each local rank's copy, if this rank can address them.
  std::vector<double> scales_;
  Formula formula_;
  std::size_t slot_bytes_;
};

}  // namespace lockstep::detail
