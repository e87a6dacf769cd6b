#include <algorithm>
#include <cstring>
#include <utility>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/prefetcher.h>
#include <lockstep/array/cpu/update_observer.h>
#include <lockstep/array/threads.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>
#include <lockstep/reducer/sharded/undo_log.h>

namespace lockstep::detail {
namespace {

/// A thread's share of a chunk.
constexpr std::int64_t piece_elements = cpu::grain_elements;
constexpr std::int64_t piece_bytes = piece_elements * sizeof(double);
/// Each counter has a cache line of its own. A thread's comes before its log.
constexpr std::int64_t counter_bytes = 64;
/// The gaps keep the entries out of each other's cache sets.
constexpr std::int64_t entry_bytes = piece_bytes + 2048;
constexpr std::int64_t log_bytes =
    counter_bytes + std::int64_t{UndoLog::most_entries} * entry_bytes;

/// A rank updates round R once all have posted round R - 2, and so have taken round R - 4.
constexpr std::int64_t places_for_posts = 4;

/// The threads' logs, the places for posted weights, and the counter of rounds.
constexpr std::int64_t bytes_of_a_rank(int threads) {
  return threads * (log_bytes + places_for_posts * piece_bytes) + counter_bytes;
}

std::atomic_ref<std::uint64_t> counter_at(std::byte* place) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(place));
}

/// Whether one kernel writes the weights and all the state in place. Weights of 16 bits are instead
/// rounded from their master copy afterwards.
bool is_observable(const SharedUpdate& update) {
  return update.how->is_one_kernel &&
         compute_dtype(update.weights.dtype()) == update.weights.dtype();
}

std::int64_t block_elements(const SharedUpdate& update) {
  return is_observable(update) ? cpu::UpdateObserver::block_elements : piece_elements;
}

/// One thread's piece of a chunk, as its counter shows it. Places count from the chunk's start.
struct Piece {
  Piece(std::int64_t chunk_elements, std::size_t round, std::int64_t thread, std::uint64_t progress)
      : begin(std::min(thread * piece_elements, chunk_elements)),
        end(std::min(begin + piece_elements, chunk_elements)) {
    const auto done = static_cast<std::int64_t>(progress / 2 - round * piece_elements);
    undone = std::clamp(begin + done, begin, end);
    is_torn = progress % 2 == 1 && done >= 0 && undone < end;
  }

  std::int64_t begin;
  std::int64_t end;
  std::int64_t undone;  ///< The first element that is not yet updated and posted.
  bool is_torn;         ///< Whether the block that begins there may be half written.
};

/// The elements of an array from one on, for copies too small to repay an Array of their own.
class Elements {
 public:
  Elements(const Array& array, std::int64_t first)
      : bytes_(size_of(array.dtype())), first_(array.data<std::byte>() + first * bytes_) {}

  void copy_to(std::byte* to, IndexRange range) const {
    std::memcpy(to, first_ + offset_of(range), bytes_in(range));
  }
  void copy_from(const std::byte* from, IndexRange range) const {
    std::memcpy(first_ + offset_of(range), from, bytes_in(range));
  }
  std::size_t bytes_in(IndexRange range) const { return range.length() * bytes_; }
  std::size_t offset_of(IndexRange range) const { return range.begin * bytes_; }

 private:
  std::size_t bytes_;
  std::byte* first_;
};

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

/// The new weights of one chunk, in shared memory. Ranges count from the chunk's start.
class UndoLog::Post {
 public:
  Post(Elements weights, std::byte* memory) : weights_(weights), memory_(memory) {}

  void give(IndexRange range) const {
    std::byte* const place = memory_ + weights_.offset_of(range);
    // The other ranks have read these lines, and small copies would wait for each in turn.
    if (range.length() == cpu::UpdateObserver::block_elements) {
      const std::size_t bytes = weights_.bytes_in(range);
      cpu::prefetch_for_writing(place + 2 * bytes, bytes);
    }
    weights_.copy_to(place, range);
  }
  void take(IndexRange range) const {
    cpu::parallel_for(range.length(), piece_elements, [&](std::int64_t begin, std::int64_t end) {
      const IndexRange part{range.begin + begin, range.begin + end};
      weights_.copy_from(memory_ + weights_.offset_of(part), part);
    });
  }

 private:
  Elements weights_;
  std::byte* memory_;
};

/// Logs and posts the blocks of this rank's chunk of one round.
class UndoLog::Writer final : public cpu::UpdateObserver {
 public:
  Writer(const UndoLog& log, const SharedUpdate& update, const Chunk& chunk, std::size_t round)
      : log_(log),
        first_count_(log.count_before(round)),
        own_(log.post_of(log.rank_, update, chunk, round)) {
    state_.reserve(update.state.size());
    for (const auto& [name, whole] : update.state) state_.emplace_back(whole, chunk.begin);
  }

  void before_update(std::int64_t begin, std::int64_t end) override {
    for (std::size_t entry = 0; entry < state_.size(); ++entry)
      state_[entry].copy_to(log_.logged(log_.rank_, begin / piece_elements, entry), {begin, end});
    report(begin / piece_elements, 2 * (begin % piece_elements) + 1);
  }

  void after_update(std::int64_t begin, std::int64_t end) override {
    own_.give({begin, end});
    report(begin / piece_elements, 2 * (begin % piece_elements + end - begin));
  }

  bool has_begun() const { return log_.counter_of(log_.rank_, 0).load() > first_count_; }

 private:
  void report(std::int64_t thread, std::uint64_t in_round) const {
    log_.counter_of(log_.rank_, thread).store(first_count_ + in_round, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_release);
  }

  const UndoLog& log_;
  std::uint64_t first_count_;
  Post own_;
  std::vector<Elements> state_;
};

UndoLog::UndoLog(const Group& group, Array memory, int threads)
    : group_(group),
      rank_(group.rank()),
      ranks_(group.size()),
      memory_(std::move(memory)),
      first_byte_(memory_.data<std::byte>()),
      threads_(threads) {}

std::optional<UndoLog> UndoLog::make(const Group& group) {
  std::int32_t threads = num_threads();
  group.all_reduce(Array::wrap(&threads, {}, Dtype::int32), ReduceOp::max);
  Array memory = allocate_common(group, group.size() * bytes_of_a_rank(threads));
  if (!memory.defined()) return std::nullopt;
  return UndoLog(group, std::move(memory), threads);
}

std::byte* UndoLog::memory_of(int rank) const {
  return first_byte_ + rank * bytes_of_a_rank(threads_);
}

std::atomic_ref<std::uint64_t> UndoLog::counter_of(int rank, std::int64_t thread) const {
  return counter_at(memory_of(rank) + thread * log_bytes);
}

std::uint64_t UndoLog::count_before(std::size_t round) const {
  return 2 * (earlier_rounds_ + round) * piece_elements;
}

UndoLog::Progress UndoLog::progress_of(int rank) const {
  const std::uint64_t start = count_before(0);
  Progress progress(threads_);
  for (int thread = 0; thread < threads_; ++thread)
    progress[thread] = std::max(counter_of(rank, thread).load(), start) - start;
  return progress;
}

std::byte* UndoLog::logged(int rank, std::int64_t thread, std::size_t entry) const {
  return memory_of(rank) + thread * log_bytes + counter_bytes + entry * entry_bytes;
}

std::atomic_ref<std::uint64_t> UndoLog::rounds_posted_by(int rank) const {
  return counter_at(memory_of(rank + 1) - counter_bytes);
}

UndoLog::Post UndoLog::post_of(int rank, const SharedUpdate& update, const Chunk& chunk,
                               std::size_t round) const {
  return {Elements(update.weights, chunk.begin),
          memory_of(rank) + threads_ * (log_bytes + round % places_for_posts * piece_bytes)};
}

std::vector<UndoLog::Chunk> UndoLog::chunks_of(int rank,
                                               std::span<const SharedUpdate> updates) const {
  const std::int64_t length = threads_ * piece_elements;
  std::vector<Chunk> chunks;
  for (std::size_t index = 0; index < updates.size(); ++index) {
    const IndexRange slice = range_of_rank(updates[index].weights.numel(), ranks_, rank);
    for (std::int64_t begin = slice.begin; begin < slice.end; begin += length)
      chunks.push_back({index, begin, std::min(begin + length, slice.end)});
  }
  return chunks;
}

void UndoLog::step(std::span<SharedUpdate> updates) {
  // This rank's mark of the last step must be invalid before any other rank writes.
  for (const SharedUpdate& update : updates) {
    update.weights.mark_changed();
    for (const auto& [name, whole] : update.state) whole.mark_changed();
  }
  std::vector<std::vector<Chunk>> chunks(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) chunks[rank] = chunks_of(rank, updates);
  const std::vector<Chunk>& own = chunks[rank_];
  const std::size_t rounds = chunks[0].size();  // Rank 0's slices are the longest.
  std::size_t taken = 0;
  const auto post = [&](std::size_t round) {
    if (round < own.size()) update_own_chunk(updates[own[round].update], own[round], round);
    rounds_posted_by(rank_).store(earlier_rounds_ + round + 1, std::memory_order_release);
  };
  try {
    run_on_common_memory(group_, Call::Kind::sharded_step, [&](const WaitForPeers& wait) {
      for (post(0); taken < rounds; ++taken) {
        if (taken + 1 < rounds) post(taken + 1);
        take_posts(updates, chunks, taken, wait);
      }
    });
  } catch (const GroupError&) {
    finish_alone(updates, taken);
  }
  earlier_rounds_ += rounds;
}

void UndoLog::take_posts(std::span<const SharedUpdate> updates,
                         std::span<const std::vector<Chunk>> chunks, std::size_t round,
                         const WaitForPeers& wait) const {
  // A rank with no chunk in this round is awaited too, since it may not have taken earlier posts.
  for (int rank = 0; rank < ranks_; ++rank)
    wait([&] { return rounds_posted_by(rank).load() > earlier_rounds_ + round; });
  for (int rank = 0; rank < ranks_; ++rank) {
    if (rank == rank_ || round >= chunks[rank].size()) continue;
    const Chunk& chunk = chunks[rank][round];
    post_of(rank, updates[chunk.update], chunk, round).take({0, chunk.length()});
  }
}

void UndoLog::update_own_chunk(const SharedUpdate& update, const Chunk& chunk,
                               std::size_t round) const {
  Writer writer(*this, update, chunk, round);
  if (is_observable(update)) {
    const Scoped<cpu::UpdateObserver*> observing(cpu::UpdateObserver::current, &writer);
    update_in_place(update, chunk.begin, chunk.end);
    if (!writer.has_begun()) fail("Sharded: the optimizer's kernel did not report its update");
    return;
  }
  cpu::parallel_for(chunk.length(), piece_elements, [&](std::int64_t begin, std::int64_t end) {
    writer.before_update(begin, end);
  });
  update_in_place(update, chunk.begin, chunk.end);
  cpu::parallel_for(chunk.length(), piece_elements,
                    [&](std::int64_t begin, std::int64_t end) { writer.after_update(begin, end); });
}

UndoLog::Progress UndoLog::copy_state_of(int rank, std::span<const SharedUpdate> from,
                                         std::span<const SharedUpdate> to) const {
  const std::vector<Chunk> chunks = chunks_of(rank, from);
  while (true) {
    Progress progress = progress_of(rank);
    for (std::size_t round = 0; round < chunks.size(); ++round) {
      const auto& [index, begin, end] = chunks[round];
      std::size_t entry = 0;
      for (const auto& [name, whole] : from[index].state) {
        const Array& copy = to[index].state.at(name);
        copy.slice(0, begin, end).copy_(whole.slice(0, begin, end));
        for (int thread = 0; thread < threads_; ++thread) {
          const Piece piece(end - begin, round, thread, progress[thread]);
          if (!piece.is_torn) continue;
          const std::int64_t after =
              std::min(piece.undone + block_elements(from[index]), piece.end);
          Elements(copy, begin).copy_from(logged(rank, thread, entry), {piece.undone, after});
        }
        ++entry;
      }
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    if (progress_of(rank) == progress) return progress;
  }
}

void UndoLog::finish_alone(std::span<SharedUpdate> updates, std::size_t rounds) const {
  const std::vector<SharedUpdate> shared(updates.begin(), updates.end());
  for (SharedUpdate& update : updates) {
    for (auto& [name, whole] : update.state) whole = Array::empty(whole.shape(), whole.dtype());
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    const Progress progress = copy_state_of(rank, shared, updates);
    const std::vector<Chunk> chunks = chunks_of(rank, updates);
    for (std::size_t round = rounds; round < chunks.size(); ++round) {
      const Chunk& chunk = chunks[round];
      const SharedUpdate& update = updates[chunk.update];
      for (int thread = 0; thread < threads_; ++thread) {
        const Piece piece(chunk.length(), round, thread, progress[thread]);
        if (rank != rank_) post_of(rank, update, chunk, round).take({piece.begin, piece.undone});
        if (piece.undone < piece.end)
          update_in_place(update, chunk.begin + piece.undone, chunk.begin + piece.end);
      }
    }
  }
}

}  // namespace lockstep::detail
