// An all-reduce within a node is a direct reduce-scatter fused with its all-gather: each rank reads
// its slice of every rank's copy, reduces it, and writes the result to every copy. There is no
// ring, since all ranks can address the same memory. The only synchronisation is a barrier, in
// which each rank raises its own counter and polls the others'.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include <lockstep/comm/shm/node_group.h>

namespace lockstep::detail {
namespace {

/// What a rank touches in one round of a reduction should stay in its second-level cache.
constexpr std::size_t longest_round = 256 << 10;

/// The memory of some contiguous arrays, end to end, which is used up from the front.
class ByteQueue {
 public:
  void push(const Array& array) {
    if (array.numel() > 0) runs_.emplace_back(array.data<std::byte>(), array.nbytes());
  }
  bool empty() const { return front_ == runs_.size(); }

  /// Takes up to `limit` bytes, and calls visit(run, bytes taken before it, its bytes) for each
  /// run.
  template <class Visit>
  void pop(std::size_t limit, const Visit& visit) {
    for (std::size_t taken = 0; taken < limit && !empty();) {
      std::span<std::byte>& run = runs_[front_];
      const std::size_t bytes = std::min(run.size(), limit - taken);
      visit(run.data(), taken, bytes);
      taken += bytes;
      run = run.subspan(bytes);
      if (run.empty()) ++front_;
    }
  }

 private:
  std::vector<std::span<std::byte>> runs_;
  std::size_t front_ = 0;
};

}  // namespace

/// Only its owner writes to a slot, which has cache lines of its own.
struct alignas(128) NodeGroup::RankSlot {
  std::uint64_t barriers;
  /// Double-buffered, since a rank may be one collective ahead of another that is still reading.
  std::array<CallDescriptor, 2> descriptors;
};

std::size_t NodeGroup::control_block_bytes(std::size_t scratch_bytes) {
  return sizeof(RankSlot) + scratch_bytes;
}

NodeGroup::NodeGroup(Link& link, std::span<const int> leaders,
                     std::shared_ptr<SharedMemory> control_block)
    : link_(link), control_block_(std::move(control_block)) {
  std::map<int, std::vector<int>> nodes;
  for (int rank = 0; rank < link.size(); ++rank) nodes[leaders[rank]].push_back(rank);
  local_ranks_ = nodes[leaders[link.rank()]];
  index_ = std::ranges::find(local_ranks_, link.rank()) - local_ranks_.begin();
  node_count_ = static_cast<int>(nodes.size());
  node_index_ = static_cast<int>(std::distance(nodes.begin(), nodes.find(leaders[link.rank()])));
  descriptors_.resize(size());

  rails_.resize(size());
  for (const auto& [leader, ranks] : nodes) {
    rails_.resize(std::min(rails_.size(), ranks.size()));
    for (std::size_t i = 0; i < rails_.size(); ++i) rails_[i].push_back(ranks[i]);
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

std::span<const CallDescriptor> NodeGroup::exchange_descriptors(const CallDescriptor& own) {
  if (size() == 1) {
    descriptors_.front() = own;
    return descriptors_;
  }
  const std::size_t buffer = own.call.sequence % 2;
  rank_slot(index_).descriptors.at(buffer) = own;
  barrier();
  for (std::size_t i = 0; i < size(); ++i) descriptors_[i] = rank_slot(i).descriptors.at(buffer);
  return descriptors_;
}

// In each round, every rank copies the next of its bytes into its scratch buffer, and after a
// barrier copies the other ranks' bytes out of theirs. Rounds alternate between the halves of the
// buffers, so each needs only that one barrier.
void NodeGroup::all_gather(std::span<const std::vector<Array>> parts) {
  if (size() == 1) return;
  std::vector<ByteQueue> queues(size());
  for (std::size_t i = 0; i < size(); ++i) {
    for (const Array& part : parts[i]) queues[i].push(part);
  }
  const std::size_t half = scratch_bytes() / 2;
  for (std::size_t start = 0; !std::ranges::all_of(queues, &ByteQueue::empty);
       start = half - start) {
    queues[index_].pop(half, [&](const std::byte* run, std::size_t offset, std::size_t bytes) {
      std::memcpy(scratch(index_) + start + offset, run, bytes);
    });
    barrier();
    for (std::size_t i = 0; i < size(); ++i) {
      if (i == index_) continue;
      queues[i].pop(half, [&](std::byte* run, std::size_t offset, std::size_t bytes) {
        std::memcpy(run, scratch(i) + start + offset, bytes);
      });
    }
  }
  barrier();
}

std::byte* NodeGroup::scratch(std::size_t local_rank) const {
  return control_block_->part(local_rank) + sizeof(RankSlot);
}

std::shared_ptr<SharedMemory> NodeGroup::allocate(std::size_t bytes) {
  if (bytes == 0 || node_count_ == link_.size()) return nullptr;
  auto memory = share_memory(link_, local_ranks_, bytes, link_.options()).memory;
  std::erase_if(allocations_, [](const Allocation& old) { return old.memory.expired(); });
  if (memory) allocations_.push_back({memory, link_.sequence()});
  return memory;
}

std::optional<Placement> NodeGroup::locate(const Array& array) const {
  if (array.device().kind() != Device::Kind::cpu || !array.is_contiguous()) return std::nullopt;
  const auto address = reinterpret_cast<std::uintptr_t>(array.data());
  for (const Allocation& allocation : allocations_) {
    auto memory = allocation.memory.lock();
    if (!memory) continue;
    const auto start = reinterpret_cast<std::uintptr_t>(memory->part(index_));
    if (address >= start && address + array.nbytes() <= start + memory->part_bytes()) {
      return Placement{std::move(memory), allocation.number, address - start};
    }
  }
  return std::nullopt;
}

NodeGroup::RankSlot& NodeGroup::rank_slot(std::size_t local_rank) const {
  return *reinterpret_cast<RankSlot*>(control_block_->part(local_rank));
}

// ---- NodeReduction -----------------------------------------------------------------------------

NodeReduction::NodeReduction(NodeGroup& node, Array flat, const std::optional<Placement>& placement,
                             std::vector<double> scales, Formula formula)
    : node_(node),
      flat_(std::move(flat)),
      scales_(std::move(scales)),
      formula_(formula),
      slot_bytes_(std::bit_floor(std::min(node.scratch_bytes(), longest_round) / node.size())) {
  if (node_.size() == 1) {
    copies_ = {own({})};
  } else if (placement) {
    for (std::size_t i = 0; i < node_.size(); ++i) {
      copies_.push_back(placement->memory->part(i) + placement->offset);
    }
  }
}

std::vector<IndexRange> NodeReduction::even_slices(std::size_t count) const {
  std::vector<IndexRange> slices(node_.size());
  for (std::size_t i = 0; i < count; ++i) slices[i] = even_part(flat_.numel(), count, i);
  return slices;
}

/// Calls `round` with the next part of each slice, until all are done.
template <class Round>
void NodeReduction::in_rounds(std::span<const IndexRange> slices, const Round& round) const {
  const auto step = static_cast<std::int64_t>(slot_bytes_ / bytes(1));
  const std::int64_t longest = std::ranges::max(slices, {}, &IndexRange::length).length();
  std::vector<IndexRange> parts(slices.size());
  for (std::int64_t done = 0; done < longest; done += step) {
    for (std::size_t i = 0; i < slices.size(); ++i)
      parts[i] = within(slices[i], {done, done + step});
    round(parts, parts[node_.index()]);
  }
}

void NodeReduction::reduce_in_place(std::optional<std::size_t> root) const {
  const std::vector<IndexRange> slices = even_slices(node_.size());
  const std::size_t self = node_.index();
  if (is_direct()) {
    std::vector<std::byte*> results;
    for (std::size_t i = 0; i < node_.size(); ++i) {
      if (root.value_or(i) == i) results.push_back(copies_[i] + bytes(slices[self].begin));
    }
    return reduce_directly(slices[self], results);
  }
  const bool receives = root.value_or(self) == self;
  in_rounds(slices, [&](std::span<const IndexRange> parts, IndexRange part) {
    reduce_through_slots(parts, receives ? own(part) : slot(self, self));
    if (receives) take_results(parts);
  });
}

void NodeReduction::reduce_scatter(std::span<const IndexRange> slices, std::byte* result) const {
  const IndexRange slice = slices[node_.index()];
  if (is_direct()) return reduce_directly(slice, {&result, 1});
  in_rounds(slices, [&](std::span<const IndexRange> parts, IndexRange part) {
    reduce_through_slots(parts, result + bytes(part.begin - slice.begin));
  });
}

void NodeReduction::all_gather(std::span<const IndexRange> slices) const {
  const std::size_t self = node_.index();
  if (is_direct()) return share_directly(slices[self]);
  in_rounds(slices, [&](std::span<const IndexRange> parts, IndexRange part) {
    node_.barrier();
    for (std::size_t i = 0; i < node_.size(); ++i) {
      if (i != self) std::memcpy(slot(i, self), own(part), bytes(part.length()));
    }
    node_.barrier();
    take_results(parts);
  });
}

void NodeReduction::reduce_directly(IndexRange part, std::span<std::byte* const> results) const {
  std::vector<Term> terms(node_.size());
  for (std::size_t i = 0; i < terms.size(); ++i) {
    terms[i] = {copies_[i] + bytes(part.begin), scales_[i]};
  }
  combine(terms, results, part.length(), formula_);
}

void NodeReduction::share_directly(IndexRange part) const {
  for (std::size_t i = 0; i < node_.size(); ++i) {
    if (i == node_.index()) continue;
    std::memcpy(copies_[i] + bytes(part.begin), own(part), bytes(part.length()));
  }
}

std::size_t NodeReduction::bytes(std::int64_t elements) const {
  return static_cast<std::size_t>(elements) * size_of(flat_.dtype());
}

std::byte* NodeReduction::slot(std::size_t owner, std::size_t reducer) const {
  return node_.scratch(owner) + (reducer * slot_bytes_);
}

// A round has two barriers. Before the first, each rank fills its own slots with its values of the
// other ranks' slices. Between them, each rank reduces the slots of its slice. After the second,
// each finds the others' results where it had left its values.
//
// A slot is thus always written by the core that read it last. Two cores pass it back and forth
// twice as fast that way as when results have slots of their own.
void NodeReduction::reduce_through_slots(std::span<const IndexRange> parts,
                                         std::byte* result) const {
  const std::size_t self = node_.index();
  std::vector<Term> terms(node_.size());
  std::vector<std::byte*> results(node_.size());
  for (std::size_t i = 0; i < node_.size(); ++i) {
    if (i != self) std::memcpy(slot(self, i), own(parts[i]), bytes(parts[i].length()));
    terms[i] = {i == self ? own(parts[i]) : slot(i, self), scales_[i]};
    results[i] = i == self ? result : slot(i, self);
  }
  node_.barrier();
  combine(terms, results, parts[self].length(), formula_);
  node_.barrier();
}

void NodeReduction::take_results(std::span<const IndexRange> parts) const {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (i == node_.index()) continue;
    std::memcpy(own(parts[i]), slot(node_.index(), i), bytes(parts[i].length()));
  }
}

}  // namespace lockstep::detail
