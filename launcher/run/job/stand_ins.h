// mpirun does not start the program or ssh itself. It starts two hidden subcommands that stand in
// for them. The stand-in for a rank sets up its variables, CPU affinity and output from a
// LaunchSpec, and tells the agent exactly how the rank ended. The stand-in for ssh hands the
// daemon's command to the agent, so the machines need no ssh between them.
#pragma once

#include <launch.pb.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/base/file.h>
#include <lockstep/launcher/run/job/launcher.h>
#include <lockstep/launcher/run/job/mpi_launcher.h>

namespace lockstep::launcher {

/// The files that an agent shares with its stand-ins. Only this user can enter the folder.
struct WorldFiles {
  /// Names the folder, for mpirun, its daemons and the stand-ins.
  static constexpr const char* variable = "LOCKSTEP_WORLD_FOLDER";

  std::filesystem::path launcher() const { return folder / "lockstep"; }
  std::filesystem::path spec() const { return folder / "spec"; }
  std::filesystem::path verdict() const { return folder / "verdict"; }
  std::filesystem::path failures() const { return folder / "failures"; }
  std::filesystem::path mpi_errors() const { return folder / "mpi-errors"; }
  std::filesystem::path output(int rank, int stream) const {
    return folder / fmt::format("output-{}-{}", rank, stream);
  }

  /// A datagram socket, at which the agent receives what stand-ins send().
  detail::Descriptor open_mailbox() const;
  void send(const launch::StandInMessage&) const;

  std::filesystem::path folder;
};

/// Nothing if no message is waiting.
std::optional<launch::StandInMessage> take_message(const detail::Descriptor& mailbox);

/// The command, variables and processors of each rank of this machine.
launch::LaunchSpec make_launch_spec(const Settings&, const launch::World&, const Scratch&,
                                    const MpiLauncher&, const Environment& user_environment);

inline constexpr const char* rank_command = "stand-in-for-rank";
inline constexpr const char* shell_command = "stand-in-for-ssh";

/// Starts the program from the LaunchSpec, and tells the agent how it ended.
int stand_in_for_rank();
/// Hands HOST COMMAND... to the agent, which has it run on that machine.
int stand_in_for_ssh(const std::vector<std::string>& words);

/// The number of ranks on all machines before `machine`.
int first_rank(const launch::World&, int machine);

}  // namespace lockstep::launcher
