// All that the launcher knows of Open MPI 4.1 and 5. A parameter that the user has set is kept.
#pragma once

#include <set>
#include <string>

#include <lockstep/launcher/run/job/mpi_launcher.h>

namespace lockstep::launcher {

/// As in "4.1.4".
std::string open_mpi_version(const Scratch&);

/// Open MPI is given made-up names for the machines, so their real ones may be equal or unknown.
int machine_of_alias(const std::string& alias);

class OpenMpi final : public MpiLauncher {
 public:
  OpenMpi(launch::World, const Scratch&, std::string interface, Environment user_environment);

  Command mpirun() const override;
  Command daemon(const std::string& command_from_mpirun) const override;
  Environment daemon_variables() const override;
  Environment rank_variables() const override;
  bool user_chose_binding() const override;

 private:
  bool user_has_set(const std::string& variable) const;
  /// Drops the defaults that the user has set, and any `include` whose `exclude` they have set.
  Environment unless_set(Environment defaults) const;
  bool is_alone() const { return world_.ranks_size() == 1; }

  launch::World world_;
  const Scratch& scratch_;
  std::string interface_;
  Environment user_;
  std::set<std::string> set_in_files_;
};

}  // namespace lockstep::launcher
