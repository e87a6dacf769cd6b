// How the layers above tell the watchdog what they are doing, for heartbeats and `lockstep status`.
#pragma once

#include <cstdint>
#include <functional>

#include <lockstep/comm/control/heartbeat.h>

namespace lockstep::detail::watchdog {

using control::ReducerReport;

/// While it lives, each heartbeat includes what `describe` returns. The watchdog's threads call
/// that at any time, so it must not wait for the program.
class ActivitySource {
 public:
  explicit ActivitySource(std::function<ReducerReport()> describe);
  ActivitySource(const ActivitySource&) = delete;
  ActivitySource& operator=(const ActivitySource&) = delete;
  ~ActivitySource();

  ReducerReport describe() const { return describe_(); }

 private:
  std::function<ReducerReport()> describe_;
};

/// For a training loop that counts its steps. Otherwise synchronisations count as steps.
void publish_step(std::int64_t);

}  // namespace lockstep::detail::watchdog
