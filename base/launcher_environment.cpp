#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/launcher_environment.h>

namespace lockstep::detail {
namespace {

/// In order of precedence, since one launcher may run inside another.
constexpr std::array launchers{
    LauncherVariables{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true},
    LauncherVariables{"PMIX_RANK", "PMIX_SIZE", true},
    LauncherVariables{"PMI_RANK", "PMI_SIZE", true},
    LauncherVariables{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", true},  // MVAPICH
    LauncherVariables{"MPIRUN_RANK", "MPIRUN_NPROCS", true},                // Its mpirun_rsh
    LauncherVariables{"PMI_ID", "MPI_LOCALNRANKS", true},                   // Hydra's port mode
    LauncherVariables{"PALS_RANKID", "PALS_LOCAL_SIZE", true},              // Cray
    LauncherVariables{"RANK", "WORLD_SIZE", false},                         // torchrun
    // Not SLURM_NTASKS, which the one process of a batch script has too.
    LauncherVariables{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false},
    LauncherVariables{"FLUX_TASK_RANK", "FLUX_JOB_SIZE", false},
    LauncherVariables{"HOROVOD_RANK", "HOROVOD_SIZE", false},
    LauncherVariables{"PET_NODE_RANK", "PET_NNODES", false},  // Kubeflow, which expects torchrun
};

/// A hash of all the launchers' variables. A child has its parent's, unless a launcher started it.
std::string digest_of_place() {
  std::string place;
  const auto add = [&](const char* name) { place += environment_text(name).value_or("") + '\n'; };
  for (const LauncherVariables& launcher : launchers) {
    add(launcher.rank);
    add(launcher.size);
  }
  for (const char* job : {"PMIX_NAMESPACE", "PMI_KVSNAME", "PMI_PORT", "PMI_FD", "PALS_APID",
                          "SLURM_STEP_ID", "FLUX_JOB_ID", "TORCHELASTIC_RUN_ID"}) {
    add(job);
  }
  return fmt::format("{:x}", std::hash<std::string>()(place));
}

void write_claim(std::string_view process) {
  setenv(rank_claim_variable, fmt::format("{}:{}", process, digest_of_place()).c_str(), 1);
}

/// Whether the variable would lead this process to act in the job of the rank that started it.
bool ties_to_parent_job(std::string_view name) {
  constexpr std::array prefixes{"PMI_",
                                "PMIX_",
                                "OMPI_MCA_ess",
                                "OMPI_MCA_orte_",
                                "OMPI_MCA_pmix",
                                "OMPI_APP_CTX_",
                                "OMPI_UNIVERSE_SIZE",
                                "OMPI_COMM_WORLD_LOCAL_SIZE",
                                "PET_",
                                "LOCKSTEP_VERDICT_FILE",
                                "LOCKSTEP_FAILURE_FILE",
                                "LOCKSTEP_JOB_FOLDER"};
  return std::ranges::any_of(prefixes,
                             [&](const char* start) { return name.starts_with(start); }) ||
         std::ranges::any_of(launchers, [&](const LauncherVariables& launcher) {
           return launcher.starts_mpi && (name == launcher.rank || name == launcher.size);
         });
}

/// If the launcher's variables describe another process, removes those that MPI would act on.
bool leave_parent_job() {
  const std::string claim = environment_text(rank_claim_variable).value_or("");
  const std::string claimant = claim.substr(0, claim.find(':'));
  // A rank that replaces its program with exec is still the rank, and must not train alone.
  if (claim != claimant + ':' + digest_of_place() || claimant == std::to_string(getpid())) {
    return false;
  }
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    names.emplace_back(variable.substr(0, variable.find('=')));
  }
  for (const std::string& name : names) {
    if (ties_to_parent_job(name)) unsetenv(name.c_str());
  }
  write_claim(claimant);  // The digest has changed, and this process may have children too.
  return true;
}

/// The environment is changed as the library loads: before there are threads that read it, and
/// before the program can call MPI_Init.
[[gnu::constructor]] void leave_parent_job_at_load() { was_started_by_a_rank(); }

}  // namespace

std::optional<int> launcher_rank() {
  for (const LauncherVariables& launcher : launchers) {
    if (!launcher.starts_mpi) continue;
    if (const auto rank = environment_number(launcher.rank)) return static_cast<int>(*rank);
  }
  return std::nullopt;
}

int launcher_local_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                           "MV2_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK", "SLURM_LOCALID"}) {
    if (const auto rank = environment_number(name)) return static_cast<int>(*rank);
  }
  return 0;
}

std::span<const LauncherVariables> known_launchers() { return launchers; }

std::optional<std::string> sign_of_other_ranks() {
  if (was_started_by_a_rank()) return std::nullopt;
  for (const LauncherVariables& launcher : launchers) {
    for (const auto& [name, if_alone] :
         {std::pair(launcher.size, 1), std::pair(launcher.rank, 0)}) {
      const std::string text = environment_text(name).value_or("");
      // An elastic size is MIN:MAX.
      const std::string most = text.substr(text.rfind(':') + 1);
      if (std::strtol(most.c_str(), nullptr, 10) > if_alone)
        return fmt::format("{}={}", name, text);
    }
  }
  return std::nullopt;
}

void claim_launcher_rank() { write_claim(std::to_string(getpid())); }

bool was_started_by_a_rank() {
  static const bool was = leave_parent_job();
  return was;
}

}  // namespace lockstep::detail
