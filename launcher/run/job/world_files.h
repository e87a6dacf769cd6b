#pragma once

#include <launch.pb.h>

#include <filesystem>
#include <optional>

#include <lockstep/base/file.h>

namespace lockstep::launcher {

/// Where an agent meets the stand-ins of its machine. Only this user can enter the folder.
struct WorldFiles {
  /// Names the folder, for mpirun, its daemons and the stand-ins.
  static constexpr const char* variable = "LOCKSTEP_WORLD_FOLDER";

  std::filesystem::path launcher() const { return folder / "lockstep"; }
  std::filesystem::path plan() const { return folder / "plan"; }
  std::filesystem::path verdict() const { return folder / "verdict"; }
  std::filesystem::path failures() const { return folder / "failures"; }
  std::filesystem::path mpi_errors() const { return folder / "mpi-errors"; }
  std::filesystem::path output(int rank, int stream) const {
    return folder / fmt::format("output-{}-{}", rank, stream);
  }

  detail::Descriptor open_mailbox() const;
  void send(const launch::StandInMessage&) const;

  std::filesystem::path folder;
};

/// Nothing if no note is waiting.
std::optional<launch::StandInMessage> take_message(const detail::Descriptor& mailbox);

}  // namespace lockstep::launcher
