// What `lockstep run` needs of the program that starts an MPI's ranks.
#pragma once

#include <launch.pb.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {

/// How to run one world on this machine.
class MpiLauncher {
 public:
  virtual ~MpiLauncher() = default;

  virtual Command mpirun() const = 0;
  virtual Command daemon(const std::string& command_from_mpirun) const = 0;
  /// What mpirun and its daemons get, beyond the user's variables.
  virtual Environment daemon_variables() const = 0;
  /// The same for the ranks.
  virtual Environment rank_variables() const = 0;
  virtual bool user_chose_binding() const = 0;

 protected:
  /// The words by which mpirun starts the stand-in for a rank.
  static std::vector<std::string> stand_in_words();
  /// For mpirun or a daemon.
  Command command(std::vector<std::string> words, const Environment& user_environment) const;
};

/// For the MPI that the library was built with.
std::unique_ptr<MpiLauncher> make_mpi_launcher(const launch::World&, const Scratch&,
                                               const Environment& user_environment);

/// The mpirun on the PATH, or beside it that of the library's own MPI. Nothing if there is none.
std::optional<std::filesystem::path> look_for_mpirun();
/// The same, but it throws.
std::filesystem::path find_mpirun();
/// How to get one, as in "Open MPI v4.1.4 (Debian: openmpi-bin)".
std::string package_of_mpirun();
/// The environment for a process that starts MPI as a singleton, with no daemon.
Environment variables_without_mpirun(Environment user_environment);

}  // namespace lockstep::launcher
