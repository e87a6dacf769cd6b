// The event loop, clock and heartbeat timer of the watchdog and of the launcher.
#pragma once

#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include <lockstep/base/file.h>
#include <lockstep/base/polling.h>

namespace lockstep::detail::control {

/// Counts only the time in which this process has been running. So a job that is paused as a whole,
/// or a coordinator that gets no processor, blames nobody for the time that it has missed.
class AwakeClock {
 public:
  /// `advance` must be called at least every `period`. A step of over twice that is a pause.
  explicit AwakeClock(Seconds period) : longest_step_(2 * period) {}

  void advance();
  Seconds now() const { return now_; }
  /// The length of a pause that has only just ended, or 0.
  Seconds recent_pause() const { return now_ - pause_ended_ < Seconds(2) ? pause_ : Seconds(0); }

 private:
  Seconds longest_step_;
  Stopwatch since_advance_;
  Seconds now_{0};
  Seconds pause_{0};
  Seconds pause_ended_{0};
};

/// A watchdog or a launcher makes all its decisions on the one thread that runs its loop. Other
/// threads only post to it, so nothing else needs a lock.
class EventLoop {
 public:
  /// `period` is the longest that the loop sleeps, which keeps its clock running.
  explicit EventLoop(Seconds period);

  /// Has the loop's thread run `action`. Any thread may call it.
  void post(std::function<void()> action);
  /// Sleeps until an action is posted, a descriptor can be read or `limit` has passed. Then
  /// advances the clock, and runs the posted actions in order.
  void run_once(Seconds limit, std::span<const int> descriptors = {});
  void run_until(Seconds limit, const std::function<bool()>& done);

  const AwakeClock& clock() const { return clock_; }
  Seconds now() const { return clock_.now(); }

 private:
  Seconds period_;
  AwakeClock clock_;
  Descriptor wake_up_;
  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
};

/// One end's account of the heartbeats on a connection.
class HeartbeatTimer {
 public:
  /// With a timeout of 0 the peer never times out, and no heartbeat is ever due.
  explicit HeartbeatTimer(const EventLoop& loop, Seconds timeout = Seconds(0))
      : loop_(&loop), timeout_(timeout), heard_(loop.now()), sent_(loop.now()) {}

  void heard() { heard_ = loop_->now(); }
  Seconds silence() const { return loop_->now() - heard_; }
  Seconds timeout() const { return timeout_; }
  bool has_timed_out() const { return timeout_.count() > 0 && silence() > timeout_; }
  /// Whether a heartbeat is due, which it is ten times in a timeout. It then counts as sent.
  bool take_due();

 private:
  const EventLoop* loop_;
  Seconds timeout_;
  Seconds heard_;
  Seconds sent_;
};

/// Starts a thread with all signals blocked, so that it takes none that are meant for the program.
/// Threads that it starts, such as gRPC's, inherit that.
std::thread start_quiet_thread(std::function<void()>);

}  // namespace lockstep::detail::control
