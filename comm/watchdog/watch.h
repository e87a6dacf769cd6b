// The watchdogs of this process, from its first group to its exit.
#pragma once

#include <cstdint>
#include <string>

#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/watchdog/bootstrap.h>

namespace lockstep::detail::watchdog {

struct Watch {
  std::uint64_t network = 0;  ///< The same on all ranks of one communicator, and on no others.
  std::uint64_t job = 0;      ///< Of the watchdog, or 0 if there is none.
};

/// A blocking collective. Ranks that already share a watchdog keep it. If one cannot be set up,
/// one rank warns, and all go on without.
Watch watch_over(const Bootstrap&);
/// Shows a process with no peers in `lockstep status`, if it lives for more than a moment.
void watch_alone();

/// Tells the coordinators how things stand. A verdict that follows from it stands on return.
void report_now();
void report_stage(Stage, const std::string& ending = "");

}  // namespace lockstep::detail::watchdog
