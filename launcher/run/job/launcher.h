// `lockstep run`, an elastic launcher in the manner of torchrun. Each machine has an Agent, which
// starts and watches the processes there. One machine also has the Coordinator, which decides when
// a world opens and closes. A world is one run of the program on a fixed set of machines, so each
// restart or change of size makes a new one. A job on one machine has both, and no network.
// If the coordinator is lost, the other machines elect one from among themselves.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/base/polling.h>

namespace lockstep::launcher {

using detail::Seconds;

/// The launcher's own exit codes. Any other is the program's.
namespace exit_code {
inline constexpr int failure = 1;
inline constexpr int bad_usage = 2;
inline constexpr int saved = 75;  ///< A program that has saved and stopped on request.
inline constexpr int not_runnable = 126;
inline constexpr int not_found = 127;
constexpr int after_signal(int number) { return 128 + number; }
}  // namespace exit_code

struct Endpoint {
  std::string host;
  int port = 29400;
};

inline constexpr Seconds default_heartbeat_timeout{20};

/// What `lockstep run` was asked to do.
struct Settings {
  std::vector<std::string> program;  ///< Its path, and then its arguments.
  int ranks = 1;                     ///< How many ranks run on this machine.
  bool is_python = false;
  std::string role = "default";
  std::optional<int> master_port;  ///< For the program's own rendezvous. By default, a free one.
  std::vector<int> shown_local_ranks;  ///< Empty to show the output of all.
  int max_restarts = 0;
  bool bind = true;
  bool labels = true;
  std::optional<std::filesystem::path> log_folder;
  std::string interface;  ///< Empty to pick one.
  Seconds stop_timeout{300};
  Seconds heartbeat_timeout = default_heartbeat_timeout;  ///< 0 turns heartbeats off.

  /// Without an endpoint, the job has this machine alone and the launcher listens nowhere.
  std::optional<Endpoint> endpoint;
  int min_machines = 1;
  int max_machines = 1;
  std::string job_name;
  int node_rank = 0;
  /// If unset, this machine coordinates when the endpoint is its own and the port is free.
  std::optional<bool> coordinates;
  bool builds_may_differ = false;
  Seconds join_timeout{600};
  Seconds last_call_timeout{3};
  Seconds rejoin_timeout = default_heartbeat_timeout;
};

/// Runs the job to its end, and returns the exit code.
int run_job(const Settings&);

}  // namespace lockstep::launcher
