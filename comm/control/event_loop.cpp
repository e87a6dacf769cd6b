#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include <lockstep/base/scoped.h>
#include <lockstep/comm/control/event_loop.h>

namespace lockstep::detail::control {

void AwakeClock::advance() {
  const Seconds step = std::exchange(since_advance_, {}).elapsed();
  now_ += std::min(step, longest_step_);
  if (step <= longest_step_) return;
  pause_ = step;
  pause_ended_ = now_;
}

EventLoop::EventLoop(Seconds period)
    : period_(period), clock_(period), wake_up_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_up_.is_open()) fail_with_errno("make an event descriptor");
}

void EventLoop::post(std::function<void()> action) {
  std::unique_lock lock(mutex_);
  posted_.push_back(std::move(action));
  lock.unlock();
  eventfd_write(wake_up_.number(), 1);
}

void EventLoop::run_once(Seconds limit, std::span<const int> descriptors) {
  std::vector<pollfd> watched{{.fd = wake_up_.number(), .events = POLLIN}};
  for (const int descriptor : descriptors) watched.push_back({.fd = descriptor, .events = POLLIN});
  const auto sleep =
      std::chrono::ceil<std::chrono::milliseconds>(std::clamp(limit, Seconds(0), period_));
  poll(watched.data(), watched.size(), static_cast<int>(sleep.count()));
  clock_.advance();

  eventfd_t wake_ups = 0;
  eventfd_read(wake_up_.number(), &wake_ups);
  std::unique_lock lock(mutex_);
  const auto actions = std::exchange(posted_, {});
  lock.unlock();
  for (const auto& action : actions) action();
}

void EventLoop::run_until(Seconds limit, const std::function<bool()>& done) {
  const Stopwatch stopwatch;
  while (!done() && stopwatch.elapsed() < limit) run_once(limit - stopwatch.elapsed());
}

bool HeartbeatTimer::take_due() {
  if (timeout_.count() == 0 || loop_->now() - sent_ < timeout_ / 10) return false;
  sent_ = loop_->now();
  return true;
}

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

}  // namespace lockstep::detail::control
