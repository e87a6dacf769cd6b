// Holds a roster against the deadlines.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/failure.h>
#include <lockstep/comm/watchdog/limits.h>
#include <lockstep/comm/watchdog/roster.h>

namespace lockstep::detail::watchdog {

struct Finding {
  std::optional<Failure> verdict;
  std::vector<std::string> warnings;  ///< Each is given only once.
};

class FailureDetector {
 public:
  /// A job that is being killed as a whole is gone by then, and so blames nobody.
  static constexpr double time_to_confirm_death = 0.1;

  FailureDetector(const Roster& roster, Limits limits) : roster_(roster), limits_(limits) {}

  Finding examine(double now);

 private:
  /// What is remembered of a stall while it lasts.
  struct StallHistory {
    double excused = -never;  ///< When it last waited for nothing but sections.
    double warned_at = 0;
  };

  std::optional<Failure> find_dead(double now) const;
  std::optional<Failure> find_early_leaver() const;
  /// The rank whose leaving has failed a collective of `victim`, if it has made none since.
  const Heartbeat* missed_by(const Heartbeat& victim) const;
  Failure blame_for_leaving(const Heartbeat& peer, const Heartbeat& victim) const;
  std::optional<Failure> find_frozen(double now) const;
  void examine_launchers(double now, Finding&);
  void examine_waits(double now, Finding&);
  void examine_ending(double now, Finding&);
  double limit_for(const WaitChain&) const;
  Failure describe(const WaitChain&, double now) const;
  std::string say_of(int rank, const std::string& what) const;
  /// The same, of a rank that may have got further since its last report.
  std::string say_of_silent(int rank, const std::string& what) const;

  const Roster& roster_;
  Limits limits_;
  std::map<Stall::Key, StallHistory> histories_;
  double warned_of_ending_at_ = 0;
  bool has_warned_of_launcher_ = false;
};

}  // namespace lockstep::detail::watchdog
