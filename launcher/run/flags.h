// The flags of `lockstep run` as they were typed, and what they mean.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/array/error.h>
#include <lockstep/launcher/run/job/settings.h>

namespace lockstep::launcher {

/// Those that need more than copying. The rest go straight into `settings`.
struct RunFlags {
  Settings settings;
  std::string ranks = "1";
  std::string machines = "1";
  bool machines_were_chosen = false;  ///< By --nnodes or --standalone, or their variables.
  std::string endpoint;
  std::vector<std::string> rendezvous_options;
  std::string master_address;
  int master_port = 29500;
  std::optional<int> node_rank;
  bool standalone = false;
  std::string binding = "share";
  std::optional<std::string> log_folder;
  std::optional<std::string> stop_timeout;
};

struct CannotRun : Error {
  CannotRun(int exit_code, const std::string& message) : Error(message), code(exit_code) {}
  int code;
};

/// `words` are those that no flag took: the program and its arguments.
Settings interpret(const RunFlags&, std::vector<std::string> words);

}  // namespace lockstep::launcher
