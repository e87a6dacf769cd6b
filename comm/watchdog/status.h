// The answer to `lockstep status`, from both ends.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/control/secret.h>

namespace lockstep::detail::watchdog {

class Roster;

JobStatus status_of(const Roster&, double now);

/// Asks all the addresses at once, and takes the first answer. Throws if there is none in time.
JobStatus ask_for_status(const std::vector<std::string>& addresses, const Secret&);

}  // namespace lockstep::detail::watchdog
