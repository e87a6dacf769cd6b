// Updates a rank's slices of shared optimizer state in place, in such a way that any other rank of
// the machine can finish the work if this one dies.
//
// The work goes in rounds of one chunk for each rank, and a chunk has a piece for each thread. A
// thread copies a block of its piece's state to its log, updates the block, and posts its new
// weights. A counter in shared memory says how far the thread has come, and serves as a seqlock.
// Every rank has the gradients, and the old weights of what it has not taken, so that is all that a
// survivor needs.
//
// A rank takes the other ranks' posts one round late. They are still in the cache then, and it
// seldom has to wait for them.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/group.h>
#include <lockstep/reducer/sharded_optimizer.h>

namespace lockstep::detail {

/// The update of one parameter. The arrays are whole, and have one dimension.
struct SharedUpdate {
  const SliceUpdate* how;
  Array weights;
  Array grad;
  std::map<std::string, Array> state;  ///< In shared memory.
};

class UndoLog {
 public:
  /// The most arrays of state that a parameter may have.
  static constexpr std::size_t most_entries = 4;

  /// A collective. Nothing if the ranks cannot share that much memory.
  static std::optional<UndoLog> make(const Group&);

  /// A collective, which returns normally even if a rank fails meanwhile. Each update's state is
  /// then replaced by a private copy, since the other ranks may still be writing.
  void step(std::span<SharedUpdate>);

 private:
  /// Elements `begin` to `end` of one update.
  struct Chunk {
    std::int64_t length() const { return end - begin; }

    std::size_t update;
    std::int64_t begin;
    std::int64_t end;
  };

  class Post;
  class Writer;
  /// The counter of each of a rank's threads, from the start of this step.
  using Progress = std::vector<std::uint64_t>;

  UndoLog(const Group&, Array memory, int threads);

  std::byte* memory_of(int rank) const;
  /// Twice the number of elements that a thread has done, plus 1 while it changes the next block.
  /// Each earlier round counts as a whole piece.
  std::atomic_ref<std::uint64_t> counter_of(int rank, std::int64_t thread) const;
  /// The value of those counters at the start of a round of this step.
  std::uint64_t count_before(std::size_t round) const;
  Progress progress_of(int rank) const;
  /// The place in a thread's log for one entry of a block's state.
  std::byte* logged(int rank, std::int64_t thread, std::size_t entry) const;
  /// How many rounds a rank has posted, in all steps.
  std::atomic_ref<std::uint64_t> rounds_posted_by(int rank) const;
  /// Where a rank posts the new weights of a round.
  Post post_of(int rank, const SharedUpdate&, const Chunk&, std::size_t round) const;
  std::vector<Chunk> chunks_of(int rank, std::span<const SharedUpdate>) const;

  void update_own_chunk(const SharedUpdate&, const Chunk&, std::size_t round) const;
  /// Waits for each other rank's post of that round. `chunks` has a list for each rank.
  void take_posts(std::span<const SharedUpdate>, std::span<const std::vector<Chunk>> chunks,
                  std::size_t round, const WaitForPeers&) const;
  /// Does what the other ranks have left undone, after taking their posts of that many rounds.
  void finish_alone(std::span<SharedUpdate>, std::size_t rounds) const;
  /// Copies a rank's slices of the state as they were after some whole blocks, and returns how far
  /// that is.
  Progress copy_state_of(int rank, std::span<const SharedUpdate> from,
                         std::span<const SharedUpdate> to) const;

  Group group_;
  int rank_;
  int ranks_;
  Array memory_;
  std::byte* first_byte_;
  int threads_;                       ///< The most that any rank has.
  std::uint64_t earlier_rounds_ = 0;  ///< The counters go on from there, so none needs a reset.
};

}  // namespace lockstep::detail
