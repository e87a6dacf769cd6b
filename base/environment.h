// The process and its surroundings: variables, /proc and standard error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// Nothing if the variable is unset or empty.
std::optional<std::string> environment_text(const char* name);
/// As above; anything but a finite number of at least 0 is an error that names the variable.
std::optional<double> environment_number(const char* name);

/// The number in a field of /proc/PID/status, such as "PPid". 0 if it cannot be read.
std::uint64_t process_status(int pid, std::string_view field, int base = 10);
/// The peak resident memory of this process. Unlike getrusage(), it leaves out the parent's.
std::int64_t peak_rss_kib();

/// Prints "lockstep: warning: MESSAGE" on standard error, in one write.
void warn(std::string_view message);

}  // namespace lockstep::detail
