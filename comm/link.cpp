#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include <lockstep/array/fail.h>
#include <lockstep/comm/job_queue.h>
#include <lockstep/comm/link.h>
#include <lockstep/comm/transfers.h>

namespace lockstep::detail {
namespace {

constexpr Seconds between_looks_at_notices{0.001};
constexpr Seconds time_to_answer_roll_call{0.5};

}  // namespace

Link::Link(std::shared_ptr<Network> network, std::shared_ptr<Channel> channel,
           const GroupOptions& options)
    : network_(std::move(network)),
      channel_(std::move(channel)),
      chunk_bytes_(options.chunk_bytes),
      timeout_(options.timeout > 0 ? Seconds(options.timeout) : Seconds::max()) {
  if (!network_) return;
  const std::vector<Address>& members = channel_->members;
  const auto own = std::ranges::find(members, network_->rank(), &Address::rank);
  rank_ = static_cast<int>(own - members.begin());
  size_ = static_cast<int>(members.size());
}

std::string Link::name_of(int rank) const {
  return network_ ? name_member(channel_->members, channel_->members[rank].rank) : "rank 0";
}

void Link::begin_collective(const char* op) {
  op_ = op;
  ++sequence_;
  // Peers that have given up leave their side of the handshake behind, and it would pass.
  if (size_ > 1) read_notices();
  throw_if_broken();
}

void Link::finish_collective() {
  if (channel_) channel_->finished = sequence_.load();
}

void Link::wait_until(const std::function<bool()>& ready) {
  const Stopwatch stopwatch;
  Seconds next_look = between_looks_at_notices;
  std::optional<Seconds> roll_call_ends;
  while (!ready()) {
    const Seconds waited = stopwatch.elapsed();
    if (waited >= next_look) {
      next_look = waited + between_looks_at_notices;
      read_notices();
      throw_if_broken();
    }
    if (roll_call_ends && waited > *roll_call_ends) break_and_throw(describe_timeout());
    if (!roll_call_ends && waited > timeout_) {
      call_roll();
      roll_call_ends = waited + time_to_answer_roll_call;
    }
    pause_between_polls(waited, this_thread_is_awaited());
  }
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

void Link::break_group(const std::string& reason) {
  const std::scoped_lock lock(reason_mutex_);
  if (reason_) return;
  reason_ = reason;
  // Even a rank that only heard the reason passes it on, so no peer hears of its echo instead.
  if (network_) network_->depart(*channel_, reason);
}

void Link::break_and_throw(const std::string& reason) {
  break_group(reason);
  fail<GroupError>("{}: {}", op_, reason);
}

bool Link::broken() const {
  const std::scoped_lock lock(reason_mutex_);
  return reason_.has_value();
}

void Link::throw_if_broken() const {
  const std::scoped_lock lock(reason_mutex_);
  if (reason_) fail<GroupError>("{}: {}", op_, *reason_);
  if (network_ && network_->exiting()) {
    fail<GroupError>("{}: MPI has ended on {}", op_, name_of(rank_));
  }
}

void Link::read_notices() {
  for (Notice& notice : network_->collect(*channel_)) {
    if (notice.kind == Notice::Kind::roll_call) {
      const auto caller = std::ranges::find(channel_->members, notice.sender, &Address::rank);
      network_->post(*caller, {Notice::Kind::present});
    } else if (notice.kind == Notice::Kind::present) {
      present_.insert(notice.sender);
    } else if (!departure_ || notice.finished < departure_->finished) {
      departure_ = std::move(notice);
    }
  }
  // A peer that saw this collective through has done its part, whatever it did next.
  if (departure_ && departure_->finished < sequence_) break_group(departure_->text);
}

void Link::call_roll() {
  present_ = {network_->rank()};
  for (const Address member : channel_->members) {
    if (member.rank != network_->rank()) network_->post(member, {Notice::Kind::roll_call});
  }
}

std::string Link::describe_timeout() const {
  std::vector<std::string> missing;
  for (int peer = 0; peer < size_; ++peer) {
    if (!present_.contains(channel_->members[peer].rank)) missing.push_back(name_of(peer));
  }
  if (missing.empty()) missing.push_back(fmt::format("data to reach {}", name_of(rank_)));
  return fmt::format("waited {} s for {} in collective {} (LOCKSTEP_TIMEOUT sets the limit)",
                     timeout_.count(), fmt::join(missing, ", "), sequence_.load());
}

}  // namespace lockstep::detail
