#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <numeric>

#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/launcher/run/job/plan.h>
#include <lockstep/launcher/run/job/world_files.h>
#include <lockstep/launcher/run/system/cores.h>

namespace lockstep::launcher {
namespace {

/// mpirun puts the variables of its own machine over these, and a shell drops those with odd names.
bool may_be_lost_on_the_way(const std::string& name) {
  const auto is_odd = [](unsigned char letter) {
    return std::isalnum(letter) == 0 && letter != '_';
  };
  return name.starts_with("OMPI_MCA_") || name.starts_with("LOCKSTEP_") || name == "PWD" ||
         std::ranges::any_of(name, is_odd);
}

Environment shared_variables(const launch::World& world, const Scratch& scratch, const OpenMpi& mpi,
                             const Environment& user_environment) {
  Environment variables = mpi.rank_variables();
  const Environment for_daemons = mpi.daemon_variables();
  for (const auto& [name, value] : user_environment) {
    if (for_daemons.contains(name) || may_be_lost_on_the_way(name)) variables[name] = value;
  }
  variables.erase("PMIX_HOSTNAME");
  variables["WORLD_SIZE"] = std::to_string(first_rank(world, world.ranks_size()));
  variables["LOCAL_WORLD_SIZE"] = std::to_string(world.ranks(world.machine()));
  variables["GROUP_RANK"] = std::to_string(world.machine());
  variables["GROUP_WORLD_SIZE"] = std::to_string(world.ranks_size());
  variables["LOCKSTEP_RESTART_COUNT"] = std::to_string(world.restarts());
  variables["LOCKSTEP_VERDICT_FILE"] = WorldFiles{scratch.world_folder()}.verdict();
  variables["LOCKSTEP_FAILURE_FILE"] = WorldFiles{scratch.world_folder()}.failures();
  variables["LOCKSTEP_JOB_FOLDER"] = scratch.folder();
  variables["LOCKSTEP_SEGMENT_PREFIX"] = scratch.segment_prefix();
  return variables;
}

}  // namespace

int first_rank(const launch::World& world, int machine) {
  return std::reduce(world.ranks().begin(), world.ranks().begin() + machine);
}

launch::LaunchSpec make_launch_spec(const Settings& settings, const launch::World& world,
                                    const Scratch& scratch, const OpenMpi& mpi,
                                    const Environment& user_environment) {
  launch::LaunchSpec plan;
  plan.mutable_words()->Add(settings.program.begin(), settings.program.end());
  plan.set_directory(std::filesystem::current_path());
  for (const char* name : {"TMPDIR", "PWD", WorldFiles::variable}) plan.add_unset(name);
  if (first_rank(world, world.ranks_size()) == 1) {
    // They count launchers, and would make a lone rank think that it had lost its peers.
    for (const detail::LauncherVariables& outer : detail::known_launchers()) {
      if (outer.starts_mpi) continue;  // Those never reach mpirun.
      plan.add_unset(outer.rank);
      plan.add_unset(outer.size);
    }
  }

  Environment variables = shared_variables(world, scratch, mpi, user_environment);
  const int fair_share = std::max(1, detail::allowed_cores() / settings.ranks);
  const auto threads = detail::environment_text("OMP_NUM_THREADS");
  if (!threads) variables["OMP_NUM_THREADS"] = std::to_string(fair_share);
  for (const std::string& variable : to_assignments(variables)) plan.add_variables(variable);

  // A user who wants more threads than a rank's share would not want them on that share alone.
  const bool threads_fit = !threads || std::strtol(threads->c_str(), nullptr, 10) <= fair_share;
  const bool bind = settings.bind && threads_fit && !mpi.user_chose_binding();
  const auto shares = share_out_processors(settings.ranks);
  for (int local = 0; local < settings.ranks; ++local) {
    const int number = first_rank(world, world.machine()) + local;
    launch::LaunchSpec::Rank& rank = (*plan.mutable_ranks())[number];
    rank.add_variables(fmt::format("RANK={}", number));
    rank.add_variables(fmt::format("LOCAL_RANK={}", local));
    if (bind && !shares.empty()) {
      rank.mutable_processors()->Add(shares[local].begin(), shares[local].end());
    }
  }
  return plan;
}

}  // namespace lockstep::launcher
