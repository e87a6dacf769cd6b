// What this process knows of its place in a job, and how it speaks to the user.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// Nothing if the variable is unset or empty.
std::optional<std::string> environment_text(const char* name);
/// As above; anything but a finite number of at least 0 is an error that names the variable.
std::optional<double> environment_number(const char* name);

/// The rank that an MPI launcher gave this process, known before MPI starts.
std::optional<int> launcher_rank();

/// The variables by which one launcher tells a process its place in a job.
struct LauncherVariables {
  const char* rank;
  const char* size;
  bool starts_mpi;  ///< Whether its processes can find each other through some MPI.
};
std::span<const LauncherVariables> known_launchers();

/// A variable, as NAME=VALUE, by which a launcher says that this process is one of several. Those
/// that it has merely inherited from a rank do not count.
std::optional<std::string> sign_of_other_ranks();

/// Notes in the environment that this process is the rank which its launcher's variables describe.
/// A Lockstep program that it starts from now on inherits them, but runs as a world of its own.
void claim_launcher_rank();
inline constexpr const char* rank_claim_variable = "LOCKSTEP_RANK_CLAIM";
/// Whether this program was started by a process that had made that claim.
bool was_started_by_a_rank();

/// Prints "lockstep: warning: MESSAGE" on standard error, in one write.
void warn(std::string_view message);

/// The cores that this process may run on.
int allowed_cores();
/// The number of kernel threads for a process whose user chose none.
void set_default_num_threads(int);
/// Keeps the calling thread's kernels on that thread, as a helper thread must.
void keep_kernels_on_this_thread();

}  // namespace lockstep::detail
