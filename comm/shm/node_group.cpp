#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <utility>

#include <lockstep/comm/shm/node_group.h>

namespace lockstep::detail {

/// Only its owner writes to a seat.
struct alignas(128) NodeGroup::RankSlot {
  std::uint64_t barriers;
  /// Used in turn: a rank may be one collective ahead of a neighbour that is still reading.
  std::array<CallDescriptor, 2> cards;
};

std::size_t NodeGroup::board_bytes(std::size_t scratch_bytes) {
  return sizeof(RankSlot) + scratch_bytes;
}

NodeGroup::NodeGroup(Link& link, std::span<const int> leaders, std::shared_ptr<SharedMemory> board)
    : link_(link), board_(std::move(board)) {
  std::map<int, std::vector<int>> nodes;
  for (int rank = 0; rank < link.size(); ++rank) nodes[leaders[rank]].push_back(rank);
  neighbours_ = nodes[leaders[link.rank()]];
  index_ = std::ranges::find(neighbours_, link.rank()) - neighbours_.begin();
  node_count_ = static_cast<int>(nodes.size());
  cards_.resize(size());

  lanes_.resize(size());
  for (const auto& [leader, ranks] : nodes) {
    lanes_.resize(std::min(lanes_.size(), ranks.size()));
    for (std::size_t i = 0; i < lanes_.size(); ++i) lanes_[i].push_back(ranks[i]);
  }
}

void NodeGroup::barrier() {
  if (size() == 1) return;
  std::atomic_ref(rank_slot(index_).barriers).store(++barriers_, std::memory_order_release);
  std::size_t arrived = 0;
  link_.wait_until([&] {
    while (arrived < size() &&
           std::atomic_ref(rank_slot(arrived).barriers).load(std::memory_order_acquire) >=
               barriers_) {
      ++arrived;
    }
    return arrived == size();
  });
}

std::span<const CallDescriptor> NodeGroup::exchange_descriptors(const CallDescriptor& card) {
  if (size() == 1) {
    cards_.front() = card;
    return cards_;
  }
  const std::size_t turn = card.call.sequence % 2;
  rank_slot(index_).cards.at(turn) = card;
  barrier();
  for (std::size_t i = 0; i < size(); ++i) cards_[i] = rank_slot(i).cards.at(turn);
  return cards_;
}

std::byte* NodeGroup::scratch(std::size_t neighbour) const {
  return board_->part(neighbour) + sizeof(RankSlot);
}

std::shared_ptr<SharedMemory> NodeGroup::allocate(std::size_t bytes, const GroupOptions& options) {
  if (bytes == 0 || node_count_ == link_.size()) return nullptr;
  auto memory = share_memory(link_, neighbours_, bytes, options).memory;
  std::erase_if(allocations_, [](const Allocation& old) { return old.memory.expired(); });
  if (memory) allocations_.push_back({memory, link_.sequence()});
  return memory;
}

std::optional<Placement> NodeGroup::locate(const Array& contiguous) const {
  const auto address = reinterpret_cast<std::uintptr_t>(contiguous.data());
  for (const Allocation& allocation : allocations_) {
    auto memory = allocation.memory.lock();
    if (!memory) continue;
    const auto start = reinterpret_cast<std::uintptr_t>(memory->part(index_));
    if (address >= start && address + contiguous.nbytes() <= start + memory->part_bytes()) {
      return Placement{std::move(memory), allocation.number, address - start};
    }
  }
  return std::nullopt;
}

NodeGroup::RankSlot& NodeGroup::rank_slot(std::size_t neighbour) const {
  return *reinterpret_cast<RankSlot*>(board_->part(neighbour));
}

}  // namespace lockstep::detail
