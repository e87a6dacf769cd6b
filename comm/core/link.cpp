#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include <lockstep/base/fail.h>
#include <lockstep/comm/core/interruption.h>
#include <lockstep/comm/core/job_queue.h>
#include <lockstep/comm/core/link.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail {
namespace {

constexpr Seconds between_looks_at_notices{0.001};

}  // namespace

Link::Link(const GroupOptions& options, Membership membership)
    : options_(options),
      membership_(std::move(membership)),
      timeout_(options.timeout > 0 ? Seconds(options.timeout) : Seconds::max()),
      progress_(membership_.group_id, membership_.job_id) {}

void Link::begin_collective(Call& call) {
  op_ = detail::name_of(call.kind);
  throw_if_mpi_has_ended();  // That is this rank's own mistake, whichever peers have gone too.
  call.sequence = ++sequence_;
  progress_.enter(call.sequence, call);
  // A peer that has given up leaves its handshake message behind, so the handshake alone would
  // pass.
  if (size() > 1) read_notices();
  throw_if_broken();
}

void Link::wait_until(const std::function<bool()>& ready) {
  watchdog::GroupProgress::Wait wait(progress_);
  const Stopwatch stopwatch;
  Seconds next_look = between_looks_at_notices;
  while (!ready()) {
    const Seconds waited = stopwatch.elapsed();
    if (waited >= next_look) {
      next_look = waited + between_looks_at_notices;
      read_notices();
      abort_if_past_limit(waited);
      if (is_interrupted()) interrupt();
      throw_if_broken();
    }
    if (waited > timeout_) {
      break_and_throw(fmt::format(
          "waited {} s in collective {}, with no watchdog to say for whom (LOCKSTEP_TIMEOUT sets "
          "the limit)",
          timeout_.count(), sequence_.load()));
    }
    const bool is_awaited = options_.jobs_are_awaited || this_thread_is_awaited();
    wait.goes_on(waited, is_awaited);
    pause_between_polls(waited, is_awaited, tuning_.longest_sleep);
  }
}

void Link::limit_waits(Seconds limit, std::string reason) {
  const std::scoped_lock lock(reason_mutex_);
  wait_limit_ = limit;
  reason_for_limit_ = std::move(reason);
}

void Link::abort_if_past_limit(Seconds waited) {
  std::unique_lock lock(reason_mutex_);
  if (waited <= wait_limit_) return;
  const std::string action = "aborted: " + reason_for_limit_;
  lock.unlock();
  withdraw(action);
}

void Link::exchange(std::span<const Message> sends, std::span<const Message> receives) {
  auto receive = receives.begin();
  for (const Message& send : sends) {
    if (send.peer != rank()) continue;
    receive = std::ranges::find(receive, receives.end(), rank(), &Message::peer);
    (receive++)->array.copy_(send.array);
  }
}

void Link::break_group(const std::string& reason, watchdog::ProgressStamp left) {
  const std::scoped_lock lock(reason_mutex_);
  if (reason_) return;
  reason_ = reason;
  left_ = left;
  // A rank that only heard the reason passes it on too, so that no peer blames this rank instead.
  // The watchdog's verdict reaches the peers by itself.
  if (!watchdog::standing_verdict()) notify_peers(reason, left);
}

void Link::withdraw(const std::string& action, watchdog::ProgressStamp left) {
  break_group(fmt::format("{} {} ({})", name_of(rank()), action, watchdog::whereabouts()), left);
}

void Link::break_and_throw(const std::string& reason) {
  break_group(reason);
  fail<GroupError>("{}: {}", op_, reason);
}

bool Link::has_lost_a_rank() const {
  const std::scoped_lock lock(reason_mutex_);
  return left_ != watchdog::ProgressStamp();
}

bool Link::broken() const {
  const std::scoped_lock lock(reason_mutex_);
  return reason_.has_value();
}

void Link::throw_if_broken() const {
  if (const auto* verdict = watchdog::standing_verdict()) {
    fail<GroupError>("{}: {}", op_, verdict->text);
  }
  const std::scoped_lock lock(reason_mutex_);
  if (left_.process != 0 && left_.process != watchdog::current_stamp().process) {
    const watchdog::PeerGone gone(fmt::format("{}: {}", op_, *reason_), left_);
    // The watchdog counts the peer as missed only once the program waits for this collective.
    if (this_thread_is_awaited()) watchdog::note_missed(gone);
    throw watchdog::PeerGone(gone);
  }
  if (reason_) fail<GroupError>("{}: {}", op_, *reason_);
  throw_if_mpi_has_ended();
}

void Link::throw_if_mpi_has_ended() const {
  if (is_exiting()) {
    fail<GroupError>("{}: MPI has ended on {}", op_, name_of(rank()));
  }
}

// Bruck's algorithm. A rank holds the values of itself and of the next ranks, and in each step gets
// as many more from the rank that comes after those.
Array all_gather_bytes(Link& link, const Array& own) {
  const int ranks = link.size();
  const int rank = link.rank();
  const Array held = Array::empty({ranks, own.numel()}, Dtype::uint8);
  held.select(0, 0).copy_(own);
  for (int count = 1; count < ranks; count *= 2) {
    const int more = std::min(count, ranks - count);
    link.exchange(std::array{Message{(rank + ranks - count) % ranks, held.slice(0, 0, more)}},
                  std::array{Message{(rank + count) % ranks, held.slice(0, count, count + more)}});
  }
  Array in_order = Array::empty(held.shape(), Dtype::uint8);
  in_order.slice(0, rank, ranks).copy_(held.slice(0, 0, ranks - rank));
  in_order.slice(0, 0, rank).copy_(held.slice(0, ranks - rank, ranks));
  return in_order;
}

}  // namespace lockstep::detail
