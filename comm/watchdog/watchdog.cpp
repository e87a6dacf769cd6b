#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <csignal>

#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/watchdog/codec.h>
#include <lockstep/comm/watchdog/rank_state.h>
#include <lockstep/comm/watchdog/verdict.h>
#include <lockstep/comm/watchdog/watchdog.h>
#include <lockstep/comm/watchdog/wording.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds time_to_connect{15};
constexpr Seconds time_for_answers{2};
constexpr Seconds time_for_last_words{0.2};
/// A coordinator that is still there knows more, and so speaks first.
constexpr double time_for_coordinators = 1;
constexpr double memory_of_waiting = 5;

}  // namespace

std::thread start_quiet_thread(std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const OnExit restore([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  return std::thread([body = std::move(body)] {
    pthread_setname_np(pthread_self(), "lockstep-watch");
    body();
  });
}

Watchdog::Watchdog(const JobConfig& terms, int rank, const std::optional<std::string>& host)
    : config_(terms),
      rank_(rank),
      clock_(terms.limits.heartbeat_period()),
      blocked_before_(time_blocked()) {
  std::packaged_task open([&] {
    if (!host) return static_cast<void>(loop_.emplace());
    coordinator_.emplace(config_, rank_, clock_);
    loop_.emplace(*host + ":0", config_.secret,
                  std::bind_front(&Coordinator::take_call, &*coordinator_));
  });
  std::future<void> opened = open.get_future();
  start_quiet_thread(std::ref(open)).join();
  opened.get();
  thread_ = start_quiet_thread([this] { serve(); });
}

Watchdog::~Watchdog() { stop(); }

void Watchdog::connect(const std::vector<CoordinatorAddress>& other_coordinators) {
  on_thread([&] {
    for (const CoordinatorAddress& post : other_coordinators)
      links_.emplace_back(*loop_, post, config_.secret, clock_);
    report(false);
    loop_->run_until(time_to_connect, [&] {
      clock_.advance();
      return std::ranges::all_of(links_, [](const CoordinatorLink& line) {
        return line.answered() > 0 || line.is_closed();
      });
    });
    for (const CoordinatorLink& line : links_) {
      if (line.answered() > 0) continue;
      const std::vector<std::string>& addresses = line.post().addresses;
      fail("cannot reach rank {} at {}", line.post().rank,
           addresses.empty() ? "any address" : fmt::format("{}", fmt::join(addresses, " or ")));
    }
  });
}

void Watchdog::begin_watching() {
  on_thread([&] {
    is_watching_ = true;
    if (coordinator_) coordinator_->begin_judging();
  });
}

void Watchdog::report_now() {
  if (!thread_.joinable()) return;
  std::uint64_t number = 0;
  on_thread([&] {
    report(true);
    number = latest_.number;
  });
  poll_for(standing_verdict() ? time_for_last_words : time_for_answers,
           [&] { return answered_ >= number; });
}

void Watchdog::stop() {
  if (!thread_.joinable()) return;
  on_thread([&] { is_stopping_ = true; });
  thread_.join();
}

void Watchdog::on_thread(std::function<void()> body) {
  std::unique_lock lock(mutex_);
  std::future<void> done = tasks_.emplace_back(std::move(body)).get_future();
  lock.unlock();
  loop_->wake();
  done.get();
}

void Watchdog::serve() {
  while (true) {
    clock_.advance();
    run_errands();
    if (is_time_to_report()) report(false);
    const double next = std::min(next_report_, coordinator_ ? coordinator_->attend() : never);
    check_links();
    if (is_stopping_) break;
    loop_->run_once(Seconds(next - clock_.now()));
  }
  // The sockets may outlive the process, in a child that it has forked.
  for (CoordinatorLink& line : links_) line.hang_up();
  loop_->run_until(time_for_last_words,
                   [&] { return !coordinator_ || !coordinator_->is_sending(); });
}

void Watchdog::run_errands() {
  std::unique_lock lock(mutex_);
  auto errands = std::exchange(tasks_, {});
  lock.unlock();
  for (auto& errand : errands) errand();
}

bool Watchdog::is_time_to_report() const {
  return clock_.now() >= next_report_ || standing_verdict().value_or("") != latest_.verdict ||
         (coordinator_ && coordinator_->wants_own_report());
}

void Watchdog::report(bool urgent) {
  const double elapsed = std::max(1e-6, std::exchange(since_report_, {}).elapsed().count());
  const double blocked = time_blocked();
  const double share = std::min(1.0, (blocked - std::exchange(blocked_before_, blocked)) / elapsed);
  const double weight = 1 - std::exp(-elapsed / std::min(memory_of_waiting, clock_.now() / 2));

  const Heartbeat before = std::exchange(latest_, make_heartbeat(config_.job));
  latest_.rank = rank_;
  latest_.number = before.number + 1;
  latest_.urgent = urgent;
  latest_.waiting_share = std::lerp(before.waiting_share, share, weight);
  latest_.verdict = standing_verdict().value_or("");
  latest_.frozen_launcher = launcher_.describe_if_frozen(clock_.now(), config_.limits.silence);
  if (coordinator_) coordinator_->record(latest_);
  if (!links_.empty()) {
    const std::string text = encode(latest_);
    for (CoordinatorLink& line : links_) line.send(text);
  }
  next_report_ = clock_.now() + config_.limits.heartbeat_period();
}

void Watchdog::check_links() {
  std::uint64_t answered = latest_.number;
  std::vector<int> lost;
  bool any_is_left = coordinator_.has_value();
  for (const CoordinatorLink& line : links_) {
    if (!line.is_closed()) answered = std::min(answered, line.answered());
    const double limit =
        line.is_closed()
            ? 0
            : std::min(config_.limits.silence, latest_.waits.empty() ? never : config_.limits.wait);
    if (line.silence() < limit + config_.limits.heartbeat_period() + time_for_coordinators) {
      any_is_left = true;
    } else if (!line.is_dismissed()) {
      lost.push_back(line.post().rank);
    }
  }
  answered_ = answered;
  if (!is_watching_ || any_is_left || lost.empty() || latest_.stage >= Stage::parted) return;
  pronounce_unless_given_up({lost.front(), Failure::Kind::frozen,
                             fmt::format("{} went silent, unless it is rank {} that is cut off",
                                         name_ranks(lost), rank_)},
                            rank_, config_.limits, clock_);
}

}  // namespace lockstep::detail::watchdog
