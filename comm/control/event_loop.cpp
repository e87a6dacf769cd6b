#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include <lockstep/comm/control/event_loop.h>

namespace lockstep::launcher {

EventLoop::EventLoop() : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!bell_.is_open()) detail::fail_with_errno("make an event descriptor");
}

void EventLoop::post(std::function<void()> action) {
  const std::scoped_lock lock(mutex_);
  posted_.push_back(std::move(action));
  eventfd_write(bell_.number(), 1);
}

void EventLoop::turn(const std::vector<int>& descriptors) {
  constexpr int longest_wait_ms = 100;
  constexpr Seconds longest_turn{0.5};
  std::vector<pollfd> watched{{.fd = bell_.number(), .events = POLLIN}};
  for (const int descriptor : descriptors) watched.push_back({.fd = descriptor, .events = POLLIN});
  poll(watched.data(), watched.size(), longest_wait_ms);
  now_ += std::min(std::exchange(since_turn_, {}).elapsed(), longest_turn);

  eventfd_t rings = 0;
  eventfd_read(bell_.number(), &rings);
  std::unique_lock lock(mutex_);
  const auto actions = std::exchange(posted_, {});
  lock.unlock();
  for (const auto& action : actions) action();
}

}  // namespace lockstep::launcher
