#pragma once

#include <launch.pb.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/failure.h>
#include <lockstep/launcher/run/job/launcher.h>

namespace lockstep::launcher {

struct Outcome {
  enum class Kind {
    finished,
    saved,        ///< It stopped on request, in good order.
    interrupted,  ///< It was asked to stop, and had no way to save.
    failed,
  };
  Kind kind;
  int code = 0;
  std::string cause;               ///< The first cause, if the world has failed.
  int rank = JobFailure::no_rank;  ///< The one at fault.
  bool was_killed = false;         ///< The culprit froze, or died of a signal other than its abort.
  /// No rank failed by itself: they, or Open MPI's daemons, only lost their connections.
  bool may_be_network = false;
};

/// Root-cause analysis for one world. When a rank fails, its peers soon fail too, and those echoes
/// may be reported first. So a recorded verdict or uncaught exception outranks the order of exits.
class ExitAnalysis {
 public:
  ExitAnalysis(int ranks, bool spans_machines) : ranks_(ranks), spans_machines_(spans_machines) {}

  void add(const launch::RankEnded&, const std::string& machine, Seconds now);
  void add_machine_error(int code, const std::string& text, Seconds now);
  /// The first verdict stands. Uncaught exceptions are kept for each rank.
  void add_failure(const JobFailure&);

  /// Whether anything has ended yet.
  bool has_begun() const { return !endings_.empty() || first_event_; }
  bool has_heard_all() const { return std::ssize(endings_) == ranks_; }
  /// Whether there is nothing more to wait for.
  bool is_complete(Seconds now) const;
  /// A notice, given once, if a rank finished long ago and others go on. They may be waiting for
  /// it.
  std::optional<std::string> remark(Seconds now);
  Outcome conclude() const;

 private:
  using Failure = JobFailure;

  struct Ending {
    launch::RankEnded report;
    std::string machine;
  };

  void wait_at_most(Seconds more, Seconds now);
  Outcome find_first_cause() const;
  static std::string describe(const Ending&);
  Outcome failure_of(const Ending&) const;
  /// Null unless that rank has failed by itself.
  const Ending* failed_ending_of(int rank) const;
  /// If `rank` died of a GroupError, a rank that died of another exception is the likelier cause.
  const Ending* cause_of_echo(int rank) const;

  int ranks_;
  bool spans_machines_;
  std::vector<Ending> endings_;
  std::optional<Outcome> first_event_;
  int first_failed_rank_ = Failure::no_rank;  ///< Set if the first event was a rank's exit.
  std::optional<Failure> verdict_;
  std::map<int, Failure> uncaught_;  ///< By rank.
  Seconds remark_time_ = Seconds::max();
  Seconds earliest_end_{0};
  Seconds deadline_ = Seconds::max();
};

}  // namespace lockstep::launcher
