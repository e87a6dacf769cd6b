// The finding that a job cannot go on. The first one stands, and ends the process.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail::watchdog {

/// From here on every collective throws it, and the process ends within two seconds, with
/// status 1 unless it fails by itself.
void accept_verdict(const std::string&);
/// Also prints it, and records it as the first cause.
void pronounce_verdict(const std::string&);
/// It takes no lock.
std::optional<std::string> standing_verdict();

/// Creates the file that LOCKSTEP_VERDICT_FILE names, unless another process has.
void record_first_cause(std::string_view text);

}  // namespace lockstep::detail::watchdog
