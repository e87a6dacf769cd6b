// What the variables of a launcher, such as mpirun, srun or torchrun, say of this process's rank.
#pragma once

#include <optional>
#include <span>
#include <string>

namespace lockstep::detail {

/// The rank that an MPI launcher gave this process, known before MPI starts.
std::optional<int> launcher_rank();
/// This process's number among those that its launcher started on this machine, or else 0.
int launcher_local_rank();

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

}  // namespace lockstep::detail
