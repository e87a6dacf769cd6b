#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include <lockstep/base/timeline.h>
#include <lockstep/train/logging/loss_log.h>
#include <lockstep/train/logging/progress.h>
#include <lockstep/train/logging/report.h>
#include <lockstep/train/logging/time_split.h>
#include <lockstep/train/metrics.h>

namespace lockstep::detail {

/// Keeps a run's losses and times, and passes them on to the progress line and the metrics.
class RunLog {
 public:
  /// `earlier_losses` has one for each step before the plan's first. The folder may be none.
  RunLog(const Group&, Progress::Plan, std::vector<double> earlier_losses,
         const std::filesystem::path& metrics_folder);

  /// How many steps have ended, since the start of the run.
  std::int64_t step() const { return plan_.first_step + std::ssize(step_seconds_); }
  bool is_in_step() const { return step_began_.has_value(); }

  void begin_step();
  /// A mean over `count` samples of this rank.
  void add_loss(double loss, double count) { losses_.add(loss, count); }
  /// Every rank calls it. It does nothing between steps.
  void end_step(double lr);
  void add_test(const train::Evaluation&);

  /// A collective: the loss of every step that has ended.
  const std::vector<double>& all_losses();
  /// Of the steps since the plan's first.
  const std::vector<double>& step_seconds() const { return step_seconds_; }
  /// A collective: says where the time of the steady steps went, if there were any.
  std::optional<TimeSplit> sum_up_time();

 private:
  using Clock = TimelineClock;

  void write_metrics();

  Group group_;
  Progress::Plan plan_;
  LossLog losses_;
  std::vector<double> step_seconds_;
  std::vector<double> held_up_seconds_;
  Clock::time_point run_began_ = Clock::now();
  std::optional<Clock::time_point> step_began_;
  Clock::duration held_up_before_step_{};
  std::optional<Span> step_span_;
  std::vector<double> unwritten_rates_;  ///< Of the latest steps, whose losses are not yet known.

  // On rank 0.
  std::optional<Progress> progress_;
  std::optional<train::Metrics> metrics_;
};

}  // namespace lockstep::detail
