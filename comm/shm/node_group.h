#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/comm/core/call.h>
#include <lockstep/comm/core/link.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/shm/shared_memory.h>

namespace lockstep::detail {

/// What a rank brings to a handshake.
struct CallDescriptor {
  Call call;
  Weight weight;
  std::uint64_t placement = 0;  ///< A digest of where its arrays lie in shared memory.
  std::optional<int> gpu;       ///< Where its arrays for NCCL are, if it has any.
  std::uint64_t on_gpu = 0;     ///< A digest of which arrays those are.
  /// The total count, if an earlier handshake has settled it and that all ranks make this call.
  std::optional<double> settled_count;
};

/// For a call on one array, which may be undefined.
inline CallDescriptor card_for(const Call& call, const Array& array) {
  CallDescriptor card{call};
  if (array.defined() && array.device().kind() == Device::Kind::cuda)
    card.gpu = array.device().index();
  return card;
}

/// Where an array lies in memory from NodeGroup::allocate().
struct Placement {
  std::shared_ptr<SharedMemory> memory;
  std::uint64_t allocation;  ///< The same number on all neighbours.
  std::size_t offset;        ///< In bytes, within this rank's part.
};

/// The ranks of a group that share memory with this one, its neighbours. A rank that shares none
/// is a node of its own, so MPI alone is just the layout in which every node has one rank.
class NodeGroup {
 public:
  /// Each rank's part of the board holds its cards, its count of barriers and its scratch.
  static std::size_t board_bytes(std::size_t scratch_bytes);

  /// `leaders` has, for each rank of the group, the lowest rank of its node.
  NodeGroup(Link&, std::span<const int> leaders, std::shared_ptr<SharedMemory> board);

  std::size_t size() const { return neighbours_.size(); }
  std::size_t index() const { return index_; }  ///< Of this rank among its neighbours.
  int node_count() const { return node_count_; }

  /// Work is cut into lanes, as many as the smallest node has ranks. Neighbour i works in lane i.
  std::size_t lane_count() const { return lanes_.size(); }
  /// The rank of each node that works in a lane.
  std::span<const int> lane(std::size_t index) const { return lanes_[index]; }

  /// Waits for the neighbours, and sees all that they wrote before it.
  void barrier();
  /// A barrier that also returns each neighbour's card. The next call overwrites them.
  std::span<const CallDescriptor> exchange_descriptors(const CallDescriptor&);
  std::byte* scratch(std::size_t neighbour) const;

  /// A step of a collective. Null where no memory can be shared.
  std::shared_ptr<SharedMemory> allocate(std::size_t bytes, const GroupOptions&);
  std::optional<Placement> locate(const Array& contiguous) const;

 private:
  struct RankSlot;
  struct Allocation {
    std::weak_ptr<SharedMemory> memory;
    std::uint64_t number;
  };

  RankSlot& rank_slot(std::size_t neighbour) const;

  Link& link_;
  std::shared_ptr<SharedMemory> board_;
  std::vector<int> neighbours_;
  std::size_t index_ = 0;
  int node_count_ = 0;
  std::vector<std::vector<int>> lanes_;
  std::uint64_t barriers_ = 0;
  std::vector<CallDescriptor> cards_;
  std::vector<Allocation> allocations_;
};

}  // namespace lockstep::detail
