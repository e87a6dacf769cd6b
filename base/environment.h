// What a process inherits: its variables, its cores and its standard error.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// Nothing if the variable is unset or empty.
std::optional<std::string> environment_text(const char* name);
/// As above; anything but a finite number of at least 0 is an error that names the variable.
std::optional<double> environment_number(const char* name);

/// The cores that this process may run on.
int allowed_cores();

/// Prints "lockstep: warning: MESSAGE" on standard error, in one write.
void warn(std::string_view message);

}  // namespace lockstep::detail
