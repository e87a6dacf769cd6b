#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <utility>

#include <lockstep/base/fail.h>
#include <lockstep/comm/watchdog/process_scan.h>
#include <lockstep/comm/watchdog/rank_state.h>
#include <lockstep/comm/watchdog/watchdog.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds time_to_connect{15};
constexpr Seconds time_for_replies{2};
constexpr Seconds time_for_last_messages{0.2};
/// A rank blames silent coordinators this much later than a coordinator would, which knows more.
constexpr double time_for_coordinators = 1;
/// The time constant of the moving average in Heartbeat::waiting_share.
constexpr double memory_of_waiting = 5;

}  // namespace

/// A rank's stream to one coordinator. It tries all addresses at once, and keeps the first to open.
class Watchdog::CoordinatorLink {
 public:
  CoordinatorLink(const control::EventLoop& loop, control::Rpc& rpc, CoordinatorAddress peer)
      : peer_(std::move(peer)), attempts_left_(peer_.addresses.size()), timer_(loop) {
    for (const std::string& address : peer_.addresses) {
      const std::size_t attempt = streams_.size();
      streams_.push_back(rpc.call(address, control::watch_method));
      streams_.back()->start({.on_open = [this, attempt] { keep_only(attempt); },
                              .on_message = [this](const std::string& text) { take_reply(text); },
                              .on_close = [this](const control::CallEnd&) { --attempts_left_; }});
    }
  }
  CoordinatorLink(const CoordinatorLink&) = delete;
  CoordinatorLink& operator=(const CoordinatorLink&) = delete;

  void send(const std::string& heartbeat) {
    for (const auto& stream : streams_) stream->send_latest(heartbeat);
  }
  void hang_up() {
    for (const auto& stream : streams_) stream->cancel();
  }

  const CoordinatorAddress& peer() const { return peer_; }
  bool is_closed() const { return attempts_left_ == 0; }
  double silence() const { return timer_.silence().count(); }
  const control::HeartbeatReply& latest_reply() const { return reply_; }

 private:
  void keep_only(std::size_t attempt) {
    const std::shared_ptr<control::Stream> chosen = streams_[attempt];
    std::erase(streams_, chosen);
    hang_up();
    streams_ = {chosen};
    attempts_left_ = 1;
  }

  void take_reply(const std::string& text) {
    const auto reply = control::decode<control::HeartbeatReply>(text);
    if (!reply) return;
    timer_.heard();
    reply_ = *reply;
    if (!reply_.verdict.text.empty()) accept_verdict(reply_.verdict);
  }

  CoordinatorAddress peer_;
  std::vector<std::shared_ptr<control::Stream>> streams_;
  std::size_t attempts_left_;
  control::HeartbeatTimer timer_;
  control::HeartbeatReply reply_;
};

Watchdog::Watchdog(const JobConfig& config, int rank, const std::optional<std::string>& address)
    : config_(config),
      rank_(rank),
      loop_(Seconds(config.limits.heartbeat_period())),
      launcher_(find_launcher()),
      blocked_before_(time_blocked()) {
  // gRPC starts threads here, which must not take the program's signals.
  std::packaged_task open([&] {
    if (!address) return static_cast<void>(rpc_.emplace(loop_, config_.secret));
    coordinator_.emplace(config_, rank_, loop_.clock());
    rpc_.emplace(loop_, config_.secret, *address,
                 std::bind_front(&Coordinator::take_call, &*coordinator_));
    if (rpc_->port() == 0) fail("cannot listen at {}", *address);
  });
  std::future<void> opened = open.get_future();
  control::start_quiet_thread(std::ref(open)).join();
  opened.get();
  thread_ = control::start_quiet_thread([this] { serve(); });
}

Watchdog::~Watchdog() { stop_thread(); }

void Watchdog::connect(const std::vector<CoordinatorAddress>& other_coordinators) {
  std::uint64_t number = 0;
  on_thread([&] {
    for (const CoordinatorAddress& peer : other_coordinators)
      links_.emplace_back(loop_, *rpc_, peer);
    send_heartbeat(/*urgent=*/false);
    number = latest_.number;
  });
  poll_for(time_to_connect, [&] { return answered_ >= number; });
  on_thread([&] {
    for (const CoordinatorLink& link : links_) {
      if (link.latest_reply().answers > 0) continue;
      const std::vector<std::string>& addresses = link.peer().addresses;
      fail("cannot reach rank {} at {}", link.peer().rank,
           addresses.empty() ? "any address" : fmt::format("{}", fmt::join(addresses, " or ")));
    }
  });
}

void Watchdog::begin_watching() {
  on_thread([&] {
    is_watching_ = true;
    if (coordinator_) coordinator_->start_detecting();
  });
}

void Watchdog::report_now() {
  if (!thread_.joinable()) return;
  std::uint64_t number = 0;
  on_thread([&] {
    send_heartbeat(/*urgent=*/true);
    number = latest_.number;
  });
  poll_for(standing_verdict() != nullptr ? time_for_last_messages : time_for_replies,
           [&] { return answered_ >= number; });
}

void Watchdog::stop() {
  stop_thread();
  rpc_->stop_polling();
}

void Watchdog::stop_thread() {
  if (!thread_.joinable()) return;
  loop_.post([this] { is_stopping_ = true; });
  thread_.join();
}

void Watchdog::on_thread(std::function<void()> body) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(body));
  std::future<void> done = task->get_future();
  loop_.post([task] { (*task)(); });
  done.get();
}

void Watchdog::serve() {
  while (true) {
    if (is_heartbeat_due()) send_heartbeat(/*urgent=*/false);
    const double next = std::min(next_heartbeat_, coordinator_ ? coordinator_->tick() : never);
    check_links();
    if (is_stopping_) break;
    loop_.run_once(Seconds(next - now()));
  }
  // The sockets may outlive the process, in a child that it has forked, so they are closed here.
  for (CoordinatorLink& link : links_) link.hang_up();
  loop_.run_until(time_for_last_messages,
                  [&] { return !coordinator_ || !coordinator_->is_sending(); });
}

bool Watchdog::is_heartbeat_due() const {
  const bool has_news = standing_verdict() != nullptr && latest_.verdict.text.empty();
  return now() >= next_heartbeat_ || has_news ||
         (coordinator_ && coordinator_->wants_own_heartbeat());
}

void Watchdog::send_heartbeat(bool urgent) {
  const double elapsed = std::max(1e-6, std::exchange(since_heartbeat_, {}).elapsed().count());
  const double blocked = time_blocked();
  const double share = std::min(1.0, (blocked - std::exchange(blocked_before_, blocked)) / elapsed);
  const double weight = 1 - std::exp(-elapsed / std::min(memory_of_waiting, now() / 2));

  const Heartbeat before = std::exchange(latest_, make_heartbeat(config_.job));
  latest_.rank = rank_;
  latest_.number = before.number + 1;
  latest_.urgent = urgent;
  latest_.waiting_share = std::lerp(before.waiting_share, share, weight);
  latest_.verdict = verdict_to_send();
  latest_.frozen_launcher =
      launcher_.describe_if_frozen(loop_.now(), Seconds(config_.limits.silence));
  if (coordinator_) coordinator_->record(latest_);
  if (!links_.empty()) {
    const std::string text = encode(latest_);
    for (CoordinatorLink& link : links_) link.send(text);
  }
  next_heartbeat_ = now() + config_.limits.heartbeat_period();
}

// A rank that has lost both coordinators gives a verdict itself, since nobody else can tell it.
void Watchdog::check_links() {
  const Limits& limits = config_.limits;
  const double patience = std::min(limits.silence, latest_.waits.empty() ? never : limits.wait);
  std::uint64_t answered = latest_.number;
  std::vector<int> lost;
  bool any_is_left = coordinator_.has_value();
  for (const CoordinatorLink& link : links_) {
    if (!link.is_closed()) answered = std::min(answered, link.latest_reply().answers);
    const double limit = link.is_closed() ? 0 : patience;
    if (link.silence() < limit + limits.heartbeat_period() + time_for_coordinators) {
      any_is_left = true;
    } else if (!link.latest_reply().dismissed) {
      lost.push_back(link.peer().rank);
    }
  }
  answered_ = answered;
  if (!is_watching_ || any_is_left || lost.empty() || latest_.stage >= Stage::parted) return;
  pronounce_unless_given_up({lost.front(), Failure::Kind::frozen,
                             fmt::format("{} went silent, unless it is rank {} that is cut off",
                                         control::name_ranks(lost), rank_)},
                            rank_, limits, loop_.clock());
}

}  // namespace lockstep::detail::watchdog
