// The finding that a job cannot go on. The first one stands, and ends the process.
#pragma once

#include <optional>
#include <string>

#include <lockstep/comm/control/failure.h>

namespace lockstep::detail::watchdog {

/// From here on every collective throws it, and the process ends within two seconds, with
/// status 1 unless it fails by itself.
void accept_verdict(const std::string&);
/// Also prints it, and records it as the first cause.
void pronounce_verdict(const Failure&);
/// It takes no lock.
std::optional<std::string> standing_verdict();

/// Creates the file that LOCKSTEP_VERDICT_FILE names, unless another process has. If it does
/// create it, it also records the failure.
void record_first_cause(const Failure&);
/// Appends a line of JSON to the file that LOCKSTEP_FAILURE_FILE names.
void record_failure(const Failure&);

}  // namespace lockstep::detail::watchdog
