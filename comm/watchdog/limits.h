// The watchdog's deadlines, and the clock that they run on.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include <lockstep/base/environment.h>
#include <lockstep/base/polling.h>

namespace lockstep::detail::watchdog {

inline constexpr double never = std::numeric_limits<double>::infinity();

/// In seconds.
struct Limits {
  double wait = 600;
  double silence = 20;

  static Limits from_environment() {
    const auto read = [](const char* name, double usual) {
      const double seconds = environment_number(name).value_or(usual);
      return seconds > 0 ? seconds : never;
    };
    return {read("LOCKSTEP_TIMEOUT", Limits().wait),
            read("LOCKSTEP_HEARTBEAT_TIMEOUT", Limits().silence)};
  }

  /// Between two reports of a rank.
  double heartbeat_period() const { return std::clamp(std::min(wait, silence) / 4, 0.05, 0.5); }
  /// When a wait is first logged.
  double long_wait() const { return std::clamp(wait / 3, 0.5, 30.0); }
};

/// Seconds in which this process has been running. So a job that is paused as a whole, or a judge
/// that is starved, blames nobody for the time that it has missed.
class AwakeClock {
 public:
  /// `advance` is meant to be called at least every `period`.
  explicit AwakeClock(double period) : longest_step_(2 * period) {}

  void advance() {
    const double step = std::exchange(since_advance_, {}).elapsed().count();
    now_ += std::min(step, longest_step_);
    if (step > longest_step_) {
      pause_ = step;
      pause_ended_ = now_;
    }
  }

  double now() const { return now_; }
  /// The length of a pause that has only just ended, or 0.
  double recent_pause() const { return now_ - pause_ended_ < 2 ? pause_ : 0; }

 private:
  double longest_step_;
  Stopwatch since_advance_;
  double now_ = 0;
  double pause_ = 0;
  double pause_ended_ = 0;
};

}  // namespace lockstep::detail::watchdog
