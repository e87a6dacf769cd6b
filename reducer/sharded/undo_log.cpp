#include <algorithm>
#include <utility>

#include <lockstep/array/threads.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/sharded/undo_log.h>

namespace lockstep::detail {
namespace {

/// A thread's share of a chunk, which stays in its L2 cache from the logging to the posting.
constexpr std::int64_t elements_of_a_thread = 1 << 15;
/// Each rank's counter has a cache line of its own, before its log.
constexpr std::int64_t counter_bytes = 64;
constexpr std::uint64_t counts_of_a_step = 1 << 26;
constexpr std::int64_t widest_element = sizeof(double);

constexpr std::int64_t bytes_of_a_rank(std::int64_t chunk_elements) {
  return counter_bytes + std::int64_t{UndoLog::most_entries + 2} * chunk_elements * widest_element;
}

void update_in_place(const SharedUpdate& update, std::int64_t begin, std::int64_t end) {
  SliceUpdate::State state;
  for (const auto& [name, whole] : update.state) state[name] = Tensor(whole.slice(0, begin, end));
  update.how->apply(Tensor(update.weights.slice(0, begin, end)),
                    Tensor(update.grad.slice(0, begin, end)), state);
  for (const auto& [name, whole] : update.state) {
    const Array& result = array_of(state.at(name));
    if (!result.shares_memory_with(whole)) whole.slice(0, begin, end).copy_(result);
  }
}

}  // namespace

UndoLog::UndoLog(const Group& group, Array memory, std::int64_t chunk_elements)
    : group_(group),
      rank_(group.rank()),
      ranks_(group.size()),
      memory_(std::move(memory)),
      chunk_elements_(chunk_elements) {}

std::optional<UndoLog> UndoLog::make(const Group& group) {
  std::int64_t chunk_elements = elements_of_a_thread * num_threads();
  group.all_reduce(Array::wrap(&chunk_elements, {}, Dtype::int64), ReduceOp::max);
  Array memory = allocate_common(group, group.size() * bytes_of_a_rank(chunk_elements));
  if (!memory.defined()) return std::nullopt;
  return UndoLog(group, std::move(memory), chunk_elements);
}

std::atomic_ref<std::uint64_t> UndoLog::counter_of(int rank) const {
  const std::int64_t first_byte = rank * bytes_of_a_rank(chunk_elements_);
  return std::atomic_ref(memory_.data<std::uint64_t>()[first_byte / sizeof(std::uint64_t)]);
}

std::uint64_t UndoLog::progress_of(int rank) const {
  return std::max(counter_of(rank).load(), start_of_step_) - start_of_step_;
}

Array UndoLog::logged(int rank, std::size_t entry, const Array& values) const {
  std::byte* log = memory_.data<std::byte>() + rank * bytes_of_a_rank(chunk_elements_);
  return Array::wrap(log + counter_bytes + entry * chunk_elements_ * widest_element, values.shape(),
                     values.dtype());
}

Array UndoLog::posted(int rank, std::size_t round, const Array& weights) const {
  return logged(rank, most_entries + (round % 2), weights);
}

std::vector<UndoLog::Chunk> UndoLog::chunks_of(int rank,
                                               std::span<const SharedUpdate> updates) const {
  std::vector<Chunk> chunks;
  for (std::size_t index = 0; index < updates.size(); ++index) {
    const IndexRange slice = range_of_rank(updates[index].weights.numel(), ranks_, rank);
    for (std::int64_t begin = slice.begin; begin < slice.end; begin += chunk_elements_)
      chunks.push_back({index, begin, std::min(begin + chunk_elements_, slice.end)});
  }
  return chunks;
}

void UndoLog::step(std::span<SharedUpdate> updates) {
  start_of_step_ += counts_of_a_step;
  // This rank's mark of the last step must be invalid before any other rank writes.
  for (const SharedUpdate& update : updates) {
    for (const auto& [name, whole] : update.state) whole.mark_changed();
  }
  std::vector<std::vector<Chunk>> chunks(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) chunks[rank] = chunks_of(rank, updates);
  std::size_t round = 0;
  try {
    group_.barrier();
    for (; round < chunks[0].size(); ++round) {  // Rank 0's slices are the longest.
      if (round < chunks[rank_].size()) {
        update_own_chunk(updates[chunks[rank_][round].update], chunks[rank_][round], round);
      }
      group_.barrier();
      for (int rank = 0; rank < ranks_; ++rank) {
        if (round >= chunks[rank].size()) continue;
        take_chunk(rank, updates[chunks[rank][round].update], chunks[rank][round], round);
      }
    }
  } catch (const GroupError&) {
    finish_alone(updates, round);
  }
}

void UndoLog::update_own_chunk(const SharedUpdate& update, const Chunk& chunk,
                               std::size_t round) const {
  const auto report = [&](std::uint64_t progress) {
    counter_of(rank_) = start_of_step_ + progress;
    std::atomic_thread_fence(std::memory_order_release);
  };
  std::size_t entry = 0;
  for (const auto& [name, whole] : update.state) {
    const Array values = whole.slice(0, chunk.begin, chunk.end);
    logged(rank_, entry++, values).copy_(values);
  }
  report(2 * round + 1);
  update_in_place(update, chunk.begin, chunk.end);
  const Array weights = update.weights.slice(0, chunk.begin, chunk.end);
  posted(rank_, round, weights).copy_(weights);
  report(2 * round + 2);
}

void UndoLog::take_chunk(int rank, const SharedUpdate& update, const Chunk& chunk,
                         std::size_t round) const {
  const Array weights = update.weights.slice(0, chunk.begin, chunk.end);
  if (rank != rank_) weights.copy_(posted(rank, round, weights));
}

std::size_t UndoLog::copy_state_of(int rank, std::span<const SharedUpdate> from,
                                   std::span<const SharedUpdate> to) const {
  const std::vector<Chunk> chunks = chunks_of(rank, from);
  while (true) {
    const std::uint64_t progress = progress_of(rank);
    for (std::size_t number = 0; number < chunks.size(); ++number) {
      const auto& [index, begin, end] = chunks[number];
      const bool is_torn = progress == 2 * number + 1;
      std::size_t entry = 0;
      for (const auto& [name, whole] : from[index].state) {
        const Array values = whole.slice(0, begin, end);
        const Array copy = to[index].state.at(name).slice(0, begin, end);
        copy.copy_(is_torn ? logged(rank, entry++, values) : values);
      }
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    if (progress_of(rank) == progress) return progress / 2;
  }
}

void UndoLog::finish_alone(std::span<SharedUpdate> updates, std::size_t rounds) const {
  const std::vector<SharedUpdate> shared(updates.begin(), updates.end());
  for (SharedUpdate& update : updates) {
    for (auto& [name, whole] : update.state) whole = Array::empty(whole.shape(), whole.dtype());
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::size_t done = copy_state_of(rank, shared, updates);
    const std::vector<Chunk> chunks = chunks_of(rank, updates);
    for (std::size_t round = rounds; round < chunks.size(); ++round) {
      const auto& [index, begin, end] = chunks[round];
      if (round < done) {
        take_chunk(rank, updates[index], chunks[round], round);
      } else {
        update_in_place(updates[index], begin, end);
      }
    }
  }
}

}  // namespace lockstep::detail
