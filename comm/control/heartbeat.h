// What the ranks of a job tell its coordinators, and what those tell the ranks and `lockstep
// status`.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail::watchdog {

inline constexpr const char* watch_method =
    "/lockstep.Watchdog/Watch";  // Heartbeat to HeartbeatReply.
inline constexpr const char* status_method = "/lockstep.Watchdog/Status";  // {} to JobStatus.

enum class Stage {
  running,
  ended,       ///< It has left main, and stays until the others have too.
  parted,      ///< It owes the others nothing, so its process may go.
  finalizing,  ///< The same, inside an MPI_Finalize that the library has called.
};

/// A point in the life of one process.
struct ProgressStamp {
  std::uint64_t process = 0;      ///< Random, and never 0 in a real one.
  std::uint64_t collectives = 0;  ///< How many it had seen through, in all its groups.

  bool operator==(const ProgressStamp&) const = default;
};

struct GroupReport {
  std::uint64_t id = 0;
  std::uint64_t entered = 0;  ///< The number of its latest collective.
  std::uint64_t finished = 0;
};

/// One wait inside a collective.
struct WaitReport {
  std::uint64_t group = 0;
  std::uint64_t sequence = 0;
  std::uint64_t serial = 0;  ///< Changes whenever the collective gets a step further.
  std::string call;
  double seconds = 0;
  bool blocks = false;  ///< Whether a thread of the program is held up by it.
};

struct ReducerReport {
  std::string phase;
  std::int64_t synchronisations = 0;
  std::uint64_t buckets = 0;
  std::uint64_t buckets_sent = 0;
  std::vector<std::string> awaited_parameters;  ///< The first few.
  std::uint64_t awaited_count = 0;
};

struct Heartbeat {
  std::uint64_t job = 0;
  int rank = 0;
  std::uint64_t number = 0;  ///< Of this report.
  bool urgent = false;       ///< It is to be judged before it is answered.

  std::string host;
  int pid = 0;
  ProgressStamp now;
  Stage stage = Stage::running;
  std::string ending;  ///< As in "has exited with status 0".
  std::int64_t step = 0;
  std::string section;
  std::string last_collective;
  double waiting_share = 0;  ///< Of the last few seconds.
  std::vector<GroupReport> groups;
  std::vector<WaitReport> waits;
  std::vector<ReducerReport> reducers;
  bool waits_in_another_job = false;
  bool is_stuck = false;  ///< Its main thread waits, and so does every job that it has under way.

  ProgressStamp missed;  ///< When a peer left, for want of which one of its collectives has failed.
  std::string missed_in;
  std::string verdict;
  /// The mpirun or daemon above it, if that has been stopped for too long, as a sentence.
  std::string frozen_launcher;
};

struct HeartbeatReply {
  std::uint64_t answers = 0;  ///< The number of the latest report.
  std::string verdict;
  bool dismissed = false;  ///< The coordinator's process may go.
};

struct RankStatus {
  Heartbeat report;
  std::string state;
  double silent_seconds = 0;
  std::vector<int> waits_for;
  std::string waits_in;
  double waited_seconds = 0;
};

struct JobStatus {
  std::uint64_t job = 0;
  std::string program;
  double seconds = 0;
  std::vector<RankStatus> ranks;
  std::vector<int> holding_up;  ///< The ranks at the end of every chain of waits.
  int slowest = -1;
  std::string verdict;
};

}  // namespace lockstep::detail::watchdog
