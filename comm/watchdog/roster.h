// What a coordinator knows of the ranks, and who waits for whom. Times are on its AwakeClock.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/comm/control/heartbeat.h>

namespace lockstep::detail::watchdog {

/// A collective in which some ranks have stood still for longer than reports take to arrive.
struct Stall {
  using Key = std::pair<std::uint64_t, std::uint64_t>;  ///< The group, and the sequence number.

  Key key;
  std::string call;
  double seconds = 0;
  std::vector<int> waiting;
  std::vector<int> blocked;  ///< Those of them that can do nothing else meanwhile.
  std::vector<int> missing;  ///< Those that have not come; or else those that do not do their part.
  bool all_have_come = false;
};

/// Where the waits that start in one collective lead.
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
    std::map<std::pair<std::uint64_t, std::uint64_t>, double>
        waits_began;  ///< By group and serial.
  };

  Roster(int size, double beat) : entries_(size), period_(beat) {}

  void record(Heartbeat, double now);
  void hang_up(int rank, double now) { entries_.at(rank).hung_up = now; }

  const std::vector<Entry>& entries() const { return entries_; }
  const Heartbeat& report_of(int rank) const { return entries_.at(rank).report; }
  /// Whether its latest report is too old to say what it is doing.
  bool is_silent(int rank, double now) const;

  std::vector<Stall> stalls(double now) const;

 private:
  void find_missing(Stall&, double now) const;

  std::vector<Entry> entries_;
  double period_;
};

/// `start` is one of `all`. With no roots, the ranks wait in a circle or for data that never comes.
WaitChain follow(const Stall& start, const std::vector<Stall>& all);

}  // namespace lockstep::detail::watchdog
