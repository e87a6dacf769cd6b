// A coordinator's view of the job: the latest heartbeat of each rank, and the wait-for graph that
// follows from them. A stalled collective points to the ranks that it misses, and each of those to
// any collective that blocks it in turn. The ranks at the ends of these paths are the stragglers. A
// graph with no such end is a deadlock. Times are seconds on the coordinator's AwakeClock.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/comm/control/heartbeat.h>

namespace lockstep::detail::watchdog {

using control::Heartbeat;
using control::Stage;

/// A collective in which some ranks have waited for longer than late heartbeats could explain.
struct Stall {
  using Key = std::pair<std::uint64_t, std::uint64_t>;  ///< The group, and the sequence number.

  Key key;
  std::string call;
  double seconds = 0;
  std::vector<int> waiting;
  std::vector<int> blocked;  ///< The waiting ranks whose program is held up too.
  std::vector<int> missing;  ///< The ranks that have not entered it, or else that make no progress.
  bool all_have_entered = false;
};

/// The part of the wait-for graph that can be reached from one stall.
struct WaitChain {
  std::vector<const Stall*> links;
  /// The ranks that are waited for and wait for nobody, each with the collective that misses it.
  std::map<int, const Stall*> roots;
};

class Roster {
 public:
  struct Entry {
    Heartbeat report;
    double heard = 0;
    double stage_began = 0;
    std::optional<double> hung_up;
    /// When each of its waits began, by group and serial number.
    std::map<std::pair<std::uint64_t, std::uint64_t>, double> waits_began;
  };

  Roster(int size, double heartbeat_period);

  void record(Heartbeat, double now);
  void hang_up(int rank, double now) { entries_.at(rank).hung_up = now; }
  /// For a rank whose relays have both gone. If they have failed, the blame is theirs.
  void lose_sight_of(int rank, double now);

  const std::vector<Entry>& entries() const { return entries_; }
  const Heartbeat& report_of(int rank) const { return entries_.at(rank).report; }
  /// Whether the rank's latest heartbeat is too old to say what it is doing.
  bool is_silent(int rank, double now) const;

  std::vector<Stall> stalls(double now) const;
  /// The answer to `lockstep status`, but for what only the coordinator knows.
  control::JobStatus status(double now) const;

 private:
  void find_missing(Stall&, double now) const;
  const char* state_of(int rank, double now) const;

  std::vector<Entry> entries_;
  double period_;
};

/// Searches breadth first from `start`, which is one of `all`. If it finds no roots, the ranks wait
/// in a cycle, or for data that never comes.
WaitChain follow(const Stall& start, const std::vector<Stall>& all);

}  // namespace lockstep::detail::watchdog
