// All that the launcher knows of Open MPI 4.1 and 5. A parameter that the user has set is kept.
#pragma once

#include <launch.pb.h>

#include <filesystem>
#include <string>

#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {

/// Throws if there is no mpirun on the PATH.
std::filesystem::path find_mpirun();
/// As in "4.1.4".
std::string open_mpi_version(const Scratch&);
/// The environment for a process that starts MPI as a singleton, with no daemon.
Environment variables_without_mpirun(Environment user_environment);

/// Open MPI is given made-up names for the machines, so their real ones may be equal or unknown.
int machine_of_alias(const std::string& alias);

/// How to run one world on this machine.
class OpenMpi {
 public:
  OpenMpi(launch::World, const Scratch&, std::string interface, Environment user_environment);

  Command mpirun() const;
  Command daemon(const std::string& command_from_mpirun) const;
  /// What mpirun and its daemons get, beyond the user's variables.
  Environment daemon_variables() const;
  /// The same for the ranks.
  Environment rank_variables() const;
  bool user_chose_binding() const;

 private:
  bool user_has_set(const std::string& variable) const;
  /// Drops the defaults that the user has set, and any `include` whose `exclude` they have set.
  Environment unless_set(Environment defaults) const;
  Command command(std::vector<std::string> words) const;
  bool is_alone() const { return world_.ranks_size() == 1; }

  launch::World world_;
  const Scratch& scratch_;
  std::string interface_;
  Environment user_;
  std::set<std::string> set_in_files_;
};

}  // namespace lockstep::launcher
