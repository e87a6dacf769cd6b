// What a run records about itself: losses, step times, the progress line, metrics and the report.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/base/timeline.h>
#include <lockstep/comm/group.h>
#include <lockstep/train/evaluation.h>
#include <lockstep/train/logging/progress.h>
#include <lockstep/train/logging/tally.h>
#include <lockstep/train/metrics.h>

namespace lockstep::detail {

/// The mean loss of each step over all ranks. The ranks all-reduce up to a second's worth of steps
/// at once, so that short steps seldom cost a collective, and the loss of a long one is shown at
/// once.
class LossLog {
 public:
  explicit LossLog(Group group, std::vector<double> earlier_losses = {})
      : group_(std::move(group)), losses_(std::move(earlier_losses)) {}

  /// Adds to the present step a mean over `count` samples.
  void add(double loss, double count);
  /// A collective: the mean so far of the present step.
  double present_mean() const;
  /// Every rank calls it once for each step. Now and then it calls reduce().
  void end_step(double seconds = 0);
  /// A collective, which brings losses() up to the last step that has ended.
  void reduce();

  const std::vector<double>& losses() const { return losses_; }
  /// The mean over the samples of the latest reduction.
  double recent_loss() const { return recent_loss_.value_or(0); }

 private:
  struct LossSum {
    double loss_sum = 0;
    double count = 0;
    double seconds = 0;
  };

  Group group_;
  LossSum present_;
  std::vector<LossSum> pending_;
  std::vector<double> losses_;
  std::optional<double> recent_loss_;
  std::size_t steps_per_reduction_ = 1;
};

/// Where the seconds of a step went, averaged over steps and ranks. The rank that is blocked least
/// in a step is its straggler. It waits for nobody, so its blocked time is exposed communication.
/// Whatever the others are blocked beyond that, they spend waiting for the straggler.
struct TimeSplit {
  double compute = 0;
  double communication = 0;
  double waiting = 0;
  int straggler = 0;
};

/// A collective. It takes, for each of one or more steps, how long the step took on this rank and
/// for how much of that the rank was blocked in collectives.
TimeSplit split_time(const Group&, std::span<const double> seconds,
                     std::span<const double> blocked);

/// What --report writes. docs/training.md describes the fields.
struct Report {
  std::vector<double> losses;
  std::vector<double> step_seconds;
  std::optional<TimeSplit> time;
  train::MetricSums test;
  // One for each rank.
  std::vector<std::int64_t> peak_rss_kib;
  std::vector<std::int64_t> parameter_checksums;
  RestartCosts costs;
};

/// What is unknown or not finite becomes null, since JSON has no other way to say it.
std::string to_json(const Report&);

/// Keeps a run's losses and times, and passes them on to the progress line and the metrics.
class RunLog {
 public:
  /// `earlier_losses` has one for each step before `first_step`. `metrics_folder` may be empty.
  RunLog(const Group&, RunLength, std::vector<double> earlier_losses,
         const std::filesystem::path& metrics_folder, const std::filesystem::path& states_folder);

  /// How many steps have ended, since the start of the run.
  std::int64_t step() const { return length_.first_step + std::ssize(step_seconds_); }
  bool is_in_step() const { return step_began_.has_value(); }

  void begin_step();
  /// `loss` is a mean over `count` samples of this rank.
  void add_loss(double loss, double count) { losses_.add(loss, count); }
  const LossLog& loss_log() const { return losses_; }
  /// Every rank calls it. It does nothing between steps.
  void end_step(double lr);
  void add_test(const train::MetricSums&);

  /// A collective: the loss of every step that has ended.
  const std::vector<double>& all_losses();
  /// A collective: prints and returns where the time went, if any step has run.
  std::optional<TimeSplit> summarise_time();
  /// Prints what restarts have cost, if there were any.
  void summarise_restarts();
  /// A collective: rank 0 writes the Report.
  void write_report(const std::filesystem::path&, const std::optional<TimeSplit>&,
                    const train::MetricSums& test, const Tensors& parameters);

 private:
  using Clock = TimelineClock;

  void write_metrics();

  Group group_;
  RunLength length_;
  LossLog losses_;
  RestartTally tally_;
  std::vector<double> step_seconds_;  ///< From `first_step` on.
  std::vector<double> blocked_seconds_;
  Clock::time_point run_began_ = Clock::now();
  std::optional<Clock::time_point> step_began_;
  Clock::duration blocked_before_step_{};
  std::optional<Span> step_span_;
  std::vector<double> unwritten_rates_;  ///< For the steps whose losses are not yet reduced.

  // On rank 0.
  std::optional<Progress> progress_;
  std::optional<train::Metrics> metrics_;
};

}  // namespace lockstep::detail
