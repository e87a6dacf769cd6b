#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include <lockstep/base/file.h>
#include <lockstep/base/polling.h>

namespace lockstep::launcher {

using detail::Seconds;

/// The launcher decides everything on one thread, which takes turns: it waits here, and then looks
/// at all that it is responsible for. Other threads only post to it.
class EventLoop {
 public:
  EventLoop();

  /// From any thread.
  void post(std::function<void()>);
  /// Waits a moment, or until one of these can be read, and runs what has been posted.
  void turn(const std::vector<int>& descriptors);
  /// Time that this process has been awake for, so that its own pause is not held against others.
  Seconds now() const { return now_; }

 private:
  detail::Descriptor bell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
  detail::Stopwatch since_turn_;
  Seconds now_{0};
};

}  // namespace lockstep::launcher
