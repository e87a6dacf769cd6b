// The watchdog's protocol: the heartbeats that ranks send to their coordinators, the replies, and
// the answer to `lockstep status`. Messages travel as JSON, since Protobuf would clash with the
// copy that LibTorch brings into a process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/failure.h>

namespace lockstep::detail::control {

/// A stream of HeartbeatBatch messages, each answered by a HeartbeatReply.
inline constexpr const char* watch_method = "/lockstep.Watchdog/Watch";
/// Any message is answered by a JobStatus.
inline constexpr const char* status_method = "/lockstep.Watchdog/Status";

/// How far a rank is on its way out of the job.
enum class Stage {
  running,
  ended,       ///< It has left main, and stays until the other ranks have too.
  parted,      ///< It owes the other ranks nothing, so its process may exit.
  finalizing,  ///< As `parted`, inside an MPI_Finalize that the library has called.
};

/// A logical timestamp of one process. Two of them show whether a rank that left one group has gone
/// on to work in another, or is on its way out.
struct ProgressStamp {
  std::uint64_t process = 0;      ///< A random id, or 0 for no process.
  std::uint64_t collectives = 0;  ///< How many it had finished, in all its groups.

  bool operator==(const ProgressStamp&) const = default;
};

struct GroupReport {
  std::uint64_t id = 0;
  // The sequence numbers of the latest collectives that the rank has entered and finished.
  std::uint64_t entered = 0;
  std::uint64_t finished = 0;
};

/// One wait for peers, inside a collective.
struct WaitReport {
  std::uint64_t group = 0;
  std::uint64_t sequence = 0;
  std::uint64_t serial = 0;  ///< Changes whenever the collective gets a step further.
  std::string call;
  double seconds = 0;
  bool blocks = false;  ///< Whether the wait holds up a thread of the program.
};

struct ReducerReport {
  std::string phase;
  std::int64_t synchronisations = 0;
  std::uint64_t buckets = 0;
  std::uint64_t buckets_sent = 0;
  std::vector<std::string> awaited_parameters;  ///< The first few that have no gradient yet.
  std::uint64_t awaited_count = 0;
};

/// A rank's whole state, so that a coordinator needs only the latest heartbeat.
struct Heartbeat {
  std::uint64_t job = 0;
  int rank = 0;
  std::uint64_t number = 0;  ///< Counts this rank's heartbeats, from 1.
  bool urgent = false;       ///< The coordinator is to look for failures before it replies.

  std::string host;
  int pid = 0;
  ProgressStamp now;
  Stage stage = Stage::running;
  std::string ending;  ///< As in "has exited with status 0".
  std::int64_t step = 0;
  std::string section;
  std::string last_collective;
  double waiting_share = 0;  ///< The part of the last few seconds that it spent waiting for peers.
  std::vector<GroupReport> groups;
  std::vector<WaitReport> waits;
  std::vector<ReducerReport> reducers;
  bool waits_in_another_job = false;
  bool is_stuck = false;  ///< Its main thread waits, and so does all its asynchronous work.

  /// If a collective of this rank has failed because a peer left, the peer's stamp as it left.
  ProgressStamp missed;
  std::string missed_in;  ///< The name of that collective.
  Failure verdict;        ///< Its text is empty if the rank knows of no verdict.
  /// A sentence that names this rank's mpirun or MPI daemon, if that has been stopped for too long.
  std::string frozen_launcher;
};

/// What a relay has heard from the ranks of its machine, and a coordinator has not answered yet.
struct HeartbeatBatch {
  std::uint64_t job = 0;
  int relay = 0;
  std::uint64_t number = 0;  ///< Counts this relay's batches, from 1.
  std::vector<Heartbeat> heartbeats;
  std::vector<int> hung_up;
};

/// From a coordinator to a relay, or from a relay to a rank.
struct HeartbeatReply {
  /// The number of the latest batch, or heartbeat, that has reached the coordinators.
  std::uint64_t answers = 0;
  Failure verdict;
  bool dismissed = false;  ///< The sender may exit now, so its silence is no failure.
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
  int slowest = -1;             ///< The straggler, if one rank stands out.
  std::string verdict;
};

/// Writes a Heartbeat, a batch, a reply or a JobStatus as JSON.
template <class Message>
std::string encode(const Message&);
/// Nothing if the text is malformed.
template <class Message>
std::optional<Message> decode(const std::string& text);

// Phrases that verdicts and `lockstep status` share.

/// The Reducer that is at work, or else the oldest. Null if there is none.
const ReducerReport* reducer_at_work(const Heartbeat&);
/// "ended", "section", "backward", "synchronising", "collective" or "computing".
std::string phase_of(const Heartbeat&);
/// As in "'fc.weight', 'fc.bias' and 3 more".
std::string name_parameters(const ReducerReport&);
/// As in "host a, pid 12, step 7, last collective barrier() as collective 3".
std::string whereabouts_of(const Heartbeat&);
/// As in "rank 1, rank 4 and 30 more".
std::string name_ranks(const std::vector<int>&);
/// The first few sentences on one line, and the number of the others.
std::string join_sentences(const std::vector<std::string>&);
/// Replaces control characters, so that a name cannot steer a terminal or forge a line.
std::string for_terminal(std::string text);

}  // namespace lockstep::detail::control
