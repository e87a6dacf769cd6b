// The limits that a container, a scheduler or `ulimit` puts on this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep::detail {

/// The cores' worth of time that this process's cgroups allow, rounded up. Nothing if unlimited.
std::optional<int> cpu_quota();
/// The cores that this process may run on, and has the quota to use.
int allowed_cores();

/// Raises the soft limit of open files, as far as is allowed, so that `more` fit beside the usual.
void allow_descriptors(std::uint64_t more);

/// Call it before threads start. Under `ulimit -v` it keeps malloc from reserving address space for
/// each thread, and throws unless `bytes` more are left. Libraries that run out of it may crash.
void require_address_space(std::uint64_t bytes);
/// For the end of an error about memory, as in " (ulimit -v allows 300 MiB)". It may be empty.
std::string note_on_address_space();

}  // namespace lockstep::detail
