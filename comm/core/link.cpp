#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include <lockstep/base/fail.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/job_queue.h>
#include <lockstep/comm/core/link.h>
#include <lockstep/comm/mpi/link.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail {
namespace {

constexpr Seconds between_looks_at_notices{0.001};

/// The same on all members, since the first one's tag is that of no other group.
std::uint64_t id_of(const Network& network, const Channel& channel) {
  const Address first = channel.members.front();
  return digest_with(digest_with(network.watch().network, first.rank), first.tag);
}

}  // namespace

Link::Link(std::shared_ptr<Network> network, std::shared_ptr<Channel> channel,
           const GroupOptions& options)
    : network_(std::move(network)),
      channel_(std::move(channel)),
      chunk_bytes_(options.chunk_bytes),
      timeout_(options.timeout > 0 ? Seconds(options.timeout) : Seconds::max()),
      progress_(network_ ? id_of(*network_, *channel_) : 0, network_ ? network_->watch().job : 0) {
  if (!network_) return;
  const std::vector<Address>& members = channel_->members;
  const auto own = std::ranges::find(members, network_->rank(), &Address::rank);
  rank_ = static_cast<int>(own - members.begin());
  size_ = static_cast<int>(members.size());
}

std::string Link::name_of(int rank) const {
  return network_ ? name_member(channel_->members, channel_->members[rank].rank) : "rank 0";
}

void Link::begin_collective(Call& call) {
  op_ = detail::name_of(call.kind);
  throw_if_mpi_has_ended();  // That is this rank's own mistake, whichever peers have gone too.
  call.sequence = ++sequence_;
  progress_.enter(call.sequence, call);
  // Peers that have given up leave their side of the handshake behind, and it would pass.
  if (size_ > 1) read_notices();
  throw_if_broken();
}

void Link::finish_collective() {
  if (channel_) channel_->finished = sequence_.load();
  progress_.finish();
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
      throw_if_broken();
    }
    if (waited > timeout_) {
      break_and_throw(fmt::format(
          "waited {} s in collective {}, with no watchdog to say for whom (LOCKSTEP_TIMEOUT sets "
          "the limit)",
          timeout_.count(), sequence_.load()));
    }
    const bool is_awaited = this_thread_is_awaited();
    wait.goes_on(waited, is_awaited);
    pause_between_polls(waited, is_awaited);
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
  const std::string deed = "aborted: " + reason_for_limit_;
  lock.unlock();
  withdraw(deed);
}

void Link::exchange(std::span<const Message> sends, std::span<const Message> receives) {
  std::size_t longest = 0;
  for (const auto messages : {sends, receives}) {
    for (const Message& message : messages) longest = std::max(longest, message.array.nbytes());
  }
  for (std::size_t offset = 0; offset < longest; offset += chunk_bytes_) {
    const auto chunk_of = [&](const Array& array) {
      return std::min(chunk_bytes_, array.nbytes() - offset);
    };
    Transfers transfers(*network_);
    for (const auto& [peer, array] : receives) {
      if (offset >= array.nbytes()) continue;
      const int sender = channel_->members[peer].rank;
      transfers.receive(sender, channel_->tag, array, offset, chunk_of(array));
    }
    for (const auto& [peer, array] : sends) {
      if (offset >= array.nbytes()) continue;
      transfers.send(channel_->members[peer], array, offset, chunk_of(array));
    }
    wait_until([&] { return transfers.done(); });
  }
}

void Link::break_group(const std::string& reason, watchdog::ProgressStamp left) {
  const std::scoped_lock lock(reason_mutex_);
  if (reason_) return;
  reason_ = reason;
  left_ = left;
  // Even a rank that only heard the reason passes it on, so no peer hears of its echo instead.
  // A verdict reaches them by itself.
  if (network_ && !watchdog::standing_verdict()) network_->depart(*channel_, reason, left);
}

void Link::withdraw(const std::string& deed, watchdog::ProgressStamp left) {
  break_group(fmt::format("{} {} ({})", name_of(rank_), deed, watchdog::whereabouts()), left);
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
    // Work that nobody ever waits for misses nobody.
    if (this_thread_is_awaited()) watchdog::note_missed(gone);
    throw watchdog::PeerGone(gone);
  }
  if (reason_) fail<GroupError>("{}: {}", op_, *reason_);
  throw_if_mpi_has_ended();
}

void Link::throw_if_mpi_has_ended() const {
  if (network_ && network_->exiting()) {
    fail<GroupError>("{}: MPI has ended on {}", op_, name_of(rank_));
  }
}

void Link::read_notices() {
  for (Notice& notice : network_->collect(*channel_)) {
    if (!departure_ || notice.finished < departure_->finished) departure_ = std::move(notice);
  }
  // A peer that saw this collective through has done its part, whatever it did next.
  if (departure_ && departure_->finished < sequence_)
    break_group(departure_->text, departure_->left);
}

}  // namespace lockstep::detail
