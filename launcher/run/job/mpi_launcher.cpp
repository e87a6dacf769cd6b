#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/launcher/run/job/mpi_launcher.h>
#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/job/stand_ins.h>

namespace lockstep::launcher {
namespace {

/// Whether the variable is one by which an outer mpirun or srun has given this process a rank.
bool is_from_outer_launcher(const std::string& name) {
  for (const char* prefix :
       {"OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE", "PMI_", "PMIX_RANK", "PMIX_NAMESPACE",
        "PMIX_SERVER_", "PMIX_HOSTNAME", "PMIX_DSTORE_", "PMIX_SYSTEM_TMPDIR"}) {
    if (name.starts_with(prefix)) return true;
  }
  return std::ranges::any_of(detail::known_launchers(), [&](const auto& launcher) {
    return launcher.starts_mpi && (name == launcher.rank || name == launcher.size);
  });
}

/// The mpiexec of MPICH and its relatives, for a job of one machine.
class Hydra final : public MpiLauncher {
 public:
  Hydra(int ranks, const Scratch& scratch, Environment user_environment)
      : ranks_(ranks), scratch_(scratch), user_(std::move(user_environment)) {}

  Command mpirun() const override {
    // Under a scheduler it would otherwise spread the ranks over the allocation.
    std::vector<std::string> words{
        find_mpirun(),          "-launcher", "fork", "-hosts", "127.0.0.1", "-n",
        std::to_string(ranks_), "-wdir",     "/"};
    std::ranges::copy(stand_in_words(), std::back_inserter(words));
    return command(std::move(words), user_);
  }

  Command daemon(const std::string& /*command_from_mpirun*/) const override {
    detail::fail("run: only Open MPI has daemons on other machines");
  }

  Environment daemon_variables() const override {
    return {{"TMPDIR", scratch_.world_folder()}, {WorldFiles::variable, scratch_.world_folder()}};
  }

  Environment rank_variables() const override { return {}; }
  bool user_chose_binding() const override { return user_.contains("HYDRA_BINDING"); }

 private:
  int ranks_;
  const Scratch& scratch_;
  Environment user_;
};

}  // namespace

std::vector<std::string> MpiLauncher::stand_in_words() {
  // Only a shell can find the stand-in, whose path differs from machine to machine.
  const auto stand_in = WorldFiles{fmt::format("${}", WorldFiles::variable)}.launcher();
  return {"/bin/sh", "-c", fmt::format("exec {} {}", stand_in.string(), rank_command)};
}

Command MpiLauncher::command(std::vector<std::string> words,
                             const Environment& user_environment) const {
  Environment environment = daemon_variables();
  for (const auto& variable : user_environment) {
    if (!is_from_outer_launcher(variable.first)) environment.insert(variable);
  }
  // A scheduler may signal every process of the job, and mpirun would not leave time to save.
  return {std::move(words), std::move(environment), {SIGTERM, SIGINT, SIGHUP, SIGUSR1}};
}

std::unique_ptr<MpiLauncher> make_mpi_launcher(const launch::World& world, const Scratch& scratch,
                                               const Environment& user_environment) {
  if (!detail::is_open_mpi())
    return std::make_unique<Hydra>(world.ranks(0), scratch, user_environment);
  return std::make_unique<OpenMpi>(world, scratch, user_environment.at("LOCKSTEP_INTERFACE"),
                                   user_environment);
}

// Debian installs both MPIs side by side, and `mpirun` is a link to that of either.
std::optional<std::filesystem::path> look_for_mpirun() {
  auto found = find_program("mpirun");
  if (!found) return found;
  std::filesystem::path own = *found;
  own += detail::is_open_mpi() ? ".openmpi" : ".mpich";
  return std::filesystem::exists(own) && !std::filesystem::equivalent(own, *found) ? own : found;
}

std::filesystem::path find_mpirun() {
  if (const auto path = look_for_mpirun()) return *path;
  detail::fail("run: there is no mpirun on the PATH; install {}", package_of_mpirun());
}

std::string package_of_mpirun() {
  return fmt::format("{} (Debian: {})", detail::mpi_library_version(),
                     detail::is_open_mpi() ? "openmpi-bin" : "mpich");
}

Environment variables_without_mpirun(Environment user_environment) {
  std::erase_if(user_environment, [](const auto& variable) {
    return is_from_outer_launcher(variable.first) || variable.first.starts_with("SLURM_");
  });
  user_environment["OMPI_MCA_ess_singleton_isolated"] = "1";
  return user_environment;
}

}  // namespace lockstep::launcher
