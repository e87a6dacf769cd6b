// What this process knows of its place in a job, and how it speaks to the user.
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

/// The rank that an MPI launcher gave this process, known before MPI starts.
std::optional<int> launcher_rank();

/// Prints "lockstep: warning: MESSAGE" on standard error, in one write.
void warn(std::string_view message);

/// The cores that this process may run on.
int allowed_cores();
/// The number of kernel threads for a process whose user chose none.
void set_default_num_threads(int);
/// Keeps the calling thread's kernels on that thread, as a helper thread must.
void keep_kernels_on_this_thread();

}  // namespace lockstep::detail
