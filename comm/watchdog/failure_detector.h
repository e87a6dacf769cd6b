// The failure detector. It tests a roster against the timeouts, the surest signs first: a closed
// connection (a rank has died), a rank that left while it was needed, heartbeats that have stopped,
// a frozen mpirun, a collective that has stalled, and a job that cannot finish. It names the cause
// and not its victims, by following the wait-for graph to its end. It only reads the roster and the
// time that it is given, so it can be tested without a job.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/watchdog/config.h>
#include <lockstep/comm/watchdog/roster.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {

struct Finding {
  std::optional<Failure> verdict;
  std::vector<std::string> warnings;  ///< Each is given only once.
};

class FailureDetector {
 public:
  /// A death is reported this late, so that a job which is being killed as a whole blames nobody.
  static constexpr double time_to_confirm_death = 0.1;

  FailureDetector(const Roster& roster, Limits limits) : roster_(roster), limits_(limits) {}

  Finding examine(double now);

 private:
  struct StallHistory {
    double excused = -never;  ///< When it last waited for nothing but sections.
    double warned_at = 0;
  };

  std::optional<Failure> find_dead(double now) const;
  std::optional<Failure> find_early_leaver() const;
  /// The rank whose leaving has failed a collective of `victim`, unless it has made more since.
  const Heartbeat* missed_by(const Heartbeat& victim) const;
  Failure blame_for_leaving(const Heartbeat& peer, const Heartbeat& victim) const;
  std::optional<Failure> find_frozen(double now) const;
  void examine_launchers(double now, Finding&);
  void examine_waits(double now, Finding&);
  void examine_ending(double now, Finding&);
  double limit_for(const WaitChain&) const;
  Failure describe(const WaitChain&, double now) const;
  /// As in "rank 1 WHAT (host a, pid 12, ...)".
  std::string say_of(int rank, const std::string& what) const;
  /// The same, for a rank that may have got further since its last heartbeat.
  std::string say_of_silent(int rank, const std::string& what) const;

  const Roster& roster_;
  Limits limits_;
  std::map<Stall::Key, StallHistory> histories_;
  double warned_of_ending_at_ = 0;
  bool has_warned_of_launcher_ = false;
};

}  // namespace lockstep::detail::watchdog
