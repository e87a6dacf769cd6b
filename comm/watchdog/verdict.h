// A verdict is the watchdog's finding that a job cannot go on. The first one in a process stands,
// and starts the failure policy: by default the process is ended, unless set_failure_handler() was
// used.
#pragma once

#include <functional>

#include <lockstep/comm/control/failure.h>

namespace lockstep::detail::watchdog {

using control::Failure;

/// Adopts a verdict that another process has given. From here on every collective throws it.
void accept_verdict(const Failure&);
/// Gives a verdict: as accept_verdict, but also prints it and records it as the first cause.
void pronounce_verdict(const Failure&);
/// Null if there is none. It takes no lock, so every collective can ask.
const Failure* standing_verdict();

/// While it lives, `action` runs before the failure policy or an uncaught exception ends the
/// process, on whichever thread does that. It may run more than once.
class FinalAction {
 public:
  explicit FinalAction(std::function<void()> action);
  FinalAction(const FinalAction&) = delete;
  FinalAction& operator=(const FinalAction&) = delete;
  ~FinalAction();

  static void run_all();

 private:
  std::function<void()> action_;
};

/// The default policy calls `wait` in place of its short sleep, before it ends the process.
void set_wait_to_unwind(std::function<void(const Failure&)> wait);

/// For the last exit handler. After a verdict, the default policy turns a status of 0 into 1, and a
/// program's own failure handler gets time to finish.
void apply_verdict_at_exit(int status);

}  // namespace lockstep::detail::watchdog
