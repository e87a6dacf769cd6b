#include <fmt/format.h>

#include <algorithm>
#include <array>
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

std::string socket_of_relay(std::uint64_t job, int rank) {
  return fmt::format("lockstep-{:016x}-{}", job, rank);
}

}  // namespace

Watchdog::Watchdog(const JobConfig& config, int rank, const Role& role)
    : config_(config),
      rank_(rank),
      loop_(Seconds(config.limits.heartbeat_period())),
      launcher_(find_launcher()),
      blocked_before_(time_blocked()) {
  if (role.relays) relay_.emplace(config_, rank_, loop_.clock());
  if (role.ranks_to_relay > 0) {
    local_sockets_.listen(socket_of_relay(config.job, rank),
                          [this](const auto& stream) { relay_->take_call(stream); });
    callers_expected_ = role.ranks_to_relay;
  }
  // gRPC starts threads here, which must not take the program's signals.
  std::packaged_task open([&] {
    if (!role.address) return static_cast<void>(rpc_.emplace(loop_, config_.secret));
    coordinator_.emplace(config_, rank_, loop_.clock());
    rpc_.emplace(loop_, config_.secret, *role.address,
                 std::bind_front(&Coordinator::take_call, &*coordinator_));
    if (rpc_->port() == 0) fail("cannot listen at {}", *role.address);
  });
  if (role.relays) {
    std::future<void> opened = open.get_future();
    control::start_quiet_thread(std::ref(open)).join();
    opened.get();
  }
  thread_ = control::start_quiet_thread([this] { serve(); });
}

Watchdog::~Watchdog() { stop_thread(); }

void Watchdog::connect_to_relays(const std::vector<int>& ranks) {
  on_thread([&] {
    for (const int relay : ranks) {
      links_.emplace_back(loop_, relay, [this, relay] {
        const auto stream = local_sockets_.call(socket_of_relay(config_.job, relay));
        stream->send(config_.local_key.hex());
        return Uplink::Streams{stream};
      });
    }
    send_heartbeat(/*urgent=*/false);
  });
}

std::vector<CoordinatorAddress> Watchdog::connect_to_coordinators(
    const std::vector<CoordinatorAddress>& others) {
  on_thread([&] {
    for (const CoordinatorAddress& peer : others) {
      links_.emplace_back(loop_, peer.rank, [this, peer] {
        Uplink::Streams streams;
        for (const std::string& address : peer.addresses) {
          streams.push_back(rpc_->call(address, control::watch_method));
        }
        return streams;
      });
    }
  });
  report_and_wait(/*urgent=*/false, time_to_connect);
  std::vector<CoordinatorAddress> unreached;
  on_thread([&] {
    for (auto peer = others.begin(); const Uplink& link : links_) {
      if (!link.has_opened()) unreached.push_back(*peer);
      ++peer;
    }
  });
  return unreached;
}

void Watchdog::begin_watching() {
  on_thread([&] {
    is_watching_ = true;
    if (coordinator_) coordinator_->start_detecting();
  });
}

void Watchdog::report_now() {
  if (!thread_.joinable()) return;
  report_and_wait(/*urgent=*/true,
                  standing_verdict() != nullptr ? time_for_last_messages : time_for_replies);
}

void Watchdog::report_and_wait(bool urgent, Seconds limit) {
  std::uint64_t number = 0;
  on_thread([&] {
    send_heartbeat(urgent);
    number = latest_.number;
  });
  std::unique_lock lock(answer_mutex_);
  answer_came_.wait_for(lock, limit, [&] { return answered_ >= number; });
}

void Watchdog::stop() {
  stop_thread();
  if (rpc_) rpc_->stop_polling();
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
    local_sockets_.dispatch();
    if (relay_ && relay_->callers() == callers_expected_) local_sockets_.stop_listening();
    for (Uplink& link : links_) {
      if (link.retry_if_due()) next_heartbeat_ = 0;
    }
    if (is_heartbeat_due()) send_heartbeat(/*urgent=*/false);
    if (relay_ && now() >= relay_->next_batch()) send_batch();
    const double next_check = coordinator_ ? coordinator_->tick() : never;
    check_links();
    take_answers();
    if (is_stopping_) break;
    const double next = std::min({is_heartbeat_due() ? 0 : next_heartbeat_, next_check,
                                  relay_ ? relay_->next_batch() : never});
    loop_.run_once(Seconds(next - now()), std::array{local_sockets_.descriptor()});
  }
  // The sockets may outlive the process, in a child that it has forked, so they are closed here.
  for (Uplink& link : links_) link.hang_up();
  if (relay_) relay_->hang_up();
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
  next_heartbeat_ = now() + config_.limits.heartbeat_period();
  if (relay_) return relay_->record(latest_);
  const std::string text = encode(latest_);
  for (Uplink& link : links_) link.send(text);
}

void Watchdog::send_batch() {
  const std::uint64_t previous = std::exchange(latest_batch_, relay_->close_batch());
  if (coordinator_) coordinator_->record(relay_->news_since(previous));
  for (Uplink& link : links_) link.send(encode(relay_->news_since(link.latest_reply().answers)));
}

void Watchdog::take_answers() {
  std::uint64_t answered = relay_ ? latest_batch_ : latest_.number;
  for (const Uplink& link : links_) {
    if (link.may_answer()) answered = std::min(answered, link.latest_reply().answers);
  }
  if (relay_) {
    relay_->pass_on_answers(answered, latest_.stage >= Stage::parted);
    answered = relay_->answered(rank_);
  }
  const std::scoped_lock lock(answer_mutex_);
  if (std::exchange(answered_, answered) != answered) answer_came_.notify_all();
}

// A rank that has lost both its relays, or a relay both coordinators, gives a verdict itself, since
// nobody else can tell it.
void Watchdog::check_links() {
  const Limits& limits = config_.limits;
  const double patience = std::min(limits.silence, latest_.waits.empty() ? never : limits.wait);
  std::vector<int> lost;
  bool any_is_left = coordinator_.has_value();
  for (const Uplink& link : links_) {
    if (!link.has_opened()) continue;
    const double limit = link.may_answer() ? patience : 0;
    if (link.silence() < limit + limits.heartbeat_period() + time_for_coordinators) {
      any_is_left = true;
    } else if (!link.latest_reply().dismissed) {
      lost.push_back(link.peer());
    }
  }
  if (!is_watching_ || any_is_left || lost.empty() || latest_.stage >= Stage::parted) return;
  pronounce_unless_given_up({lost.front(), Failure::Kind::frozen,
                             fmt::format("{} went silent, unless it is rank {} that is cut off",
                                         control::name_ranks(lost), rank_)},
                            rank_, limits, loop_.clock());
}

}  // namespace lockstep::detail::watchdog
