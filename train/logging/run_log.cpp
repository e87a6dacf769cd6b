#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <iostream>
#include <numeric>
#include <utility>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/train/core/checksum.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/logging/run_log.h>

namespace lockstep::detail {
namespace {

double mean_of(std::span<const double> values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

double median(std::span<const double> unsorted) {
  if (unsorted.empty()) return NAN;
  std::vector<double> seconds(unsorted.begin(), unsorted.end());
  std::ranges::sort(seconds);
  return (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2;
}

/// Leaves out the first fifth of the steps, in which caches and the allocator warm up.
std::span<const double> steady(std::span<const double> steps) {
  return steps.subspan(steps.size() / 5);
}

std::string describe(const TimeSplit& split) {
  const double whole = split.compute + split.communication + split.waiting;
  return fmt::format(
      "a step took {:.1f} ms: {:.0f}% compute, {:.0f}% exposed communication, {:.0f}% waiting for "
      "the slowest rank (on the whole, rank {})",
      1000 * whole, 100 * split.compute / whole, 100 * split.communication / whole,
      100 * split.waiting / whole, split.straggler);
}

}  // namespace

void LossLog::add(double loss, double count) {
  present_.loss_sum += loss * count;
  present_.count += count;
}

double LossLog::present_mean() const {
  std::array sums{present_.loss_sum, present_.count};
  group_.all_reduce(Array::wrap(sums.data(), {2}, Dtype::float64));
  return sums[0] / sums[1];
}

void LossLog::end_step(double seconds) {
  present_.seconds = seconds;
  pending_.push_back(std::exchange(present_, {}));
  if (pending_.size() >= steps_per_reduction_) reduce();
}

void LossLog::reduce() {
  if (pending_.empty()) return;
  static_assert(sizeof(LossSum) == 3 * sizeof(double));
  group_.all_reduce(Array::wrap(pending_.data(), {std::ssize(pending_), 3}, Dtype::float64));
  LossSum recent;
  for (const LossSum& step : pending_) {
    losses_.push_back(step.loss_sum / step.count);
    recent.loss_sum += step.loss_sum;
    recent.count += step.count;
  }
  recent_loss_ = recent.loss_sum / recent.count;
  // The time has been summed over the ranks, so they all choose alike.
  const double steps_per_second = group_.size() / pending_.back().seconds;
  steps_per_reduction_ = static_cast<std::size_t>(std::clamp(steps_per_second, 1.0, 20.0));
  pending_.clear();
}

TimeSplit split_time(const Group& group, std::span<const double> seconds,
                     std::span<const double> blocked) {
  std::vector<double> least(blocked.begin(), blocked.end());
  group.all_reduce(Array::wrap(least.data(), {std::ssize(least)}, Dtype::float64), ReduceOp::min);
  const std::vector<double> blocked_by_rank = all_gather_number(group, mean_of(blocked));
  return {.compute = mean_of(all_gather_number(group, mean_of(seconds))) - mean_of(blocked_by_rank),
          .communication = mean_of(least),
          .waiting = std::max(0.0, mean_of(blocked_by_rank) - mean_of(least)),
          .straggler = static_cast<int>(std::ranges::min_element(blocked_by_rank) -
                                        blocked_by_rank.begin())};
}

std::string to_json(const Report& report) {
  const TimeSplit time = report.time.value_or(TimeSplit{NAN, NAN, NAN});
  nlohmann::ordered_json json{
      {"ranks", report.peak_rss_kib.size()},
      {"step_ms", 1000 * median(steady(report.step_seconds))},
      {"compute_ms", 1000 * time.compute},
      {"communication_ms", 1000 * time.communication},
      {"waiting_ms", 1000 * time.waiting},
      {"peak_rss_mb", static_cast<double>(std::ranges::max(report.peak_rss_kib)) / 1024},
      {"test_loss", NAN},
      {"test_accuracy", NAN},
  };
  for (const auto& [name, metric] : report.test) json["test_" + name] = metric.mean();
  json["restarts"] = report.costs.restarts;
  json["steps_redone"] = report.costs.steps_redone;
  json["useful_share"] = report.costs.useful_share;
  json["parameter_checksums"] = report.parameter_checksums;
  json["losses"] = report.losses;
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

RunLog::RunLog(const Group& group, RunLength length, std::vector<double> earlier_losses,
               const std::filesystem::path& metrics_folder,
               const std::filesystem::path& states_folder)
    : group_(group),
      length_(length),
      losses_(group, std::move(earlier_losses)),
      tally_(group, states_folder, length.first_step) {
  on_rank_zero(group, [&] {
    if (!metrics_folder.empty()) metrics_.emplace(metrics_folder, length.first_step, group);
    progress_.emplace(std::cout, output_reaches_terminal(), length);
    if (step() > 0) progress_->say(fmt::format("resuming after step {}", step()));
  });
}

void RunLog::begin_step() {
  step_span_.emplace(SpanKind::compute, "step", [&] { return fmt::format("step {}", step()); });
  tally_.begin_step();
  step_began_ = Clock::now();
  blocked_before_step_ = time_blocked();
}

void RunLog::end_step(double lr) {
  if (!step_began_) return;
  const auto seconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  tally_.end_step();
  losses_.end_step(seconds_since(*step_began_));
  step_seconds_.push_back(seconds_since(*step_began_));
  blocked_seconds_.push_back(
      std::chrono::duration<double>(time_blocked() - blocked_before_step_).count());
  step_began_.reset();
  step_span_.reset();
  unwritten_rates_.push_back(lr);
  if (step() == length_.steps) losses_.reduce();
  write_metrics();
  if (progress_) progress_->update(step(), losses_.recent_loss(), seconds_since(run_began_));
}

void RunLog::add_test(const train::MetricSums& test) {
  if (!progress_) return;
  const bool whole_epochs = step() > 0 && step() % length_.steps_per_epoch == 0;
  std::string line = whole_epochs ? fmt::format("after epoch {}", step() / length_.steps_per_epoch)
                                  : fmt::format("after step {}", step());
  std::vector<std::pair<std::string, train::MetricSum>> loss_first(test.begin(), test.end());
  std::ranges::stable_partition(loss_first, [](const auto& each) { return each.first == "loss"; });
  for (const auto& [name, metric] : loss_first) {
    if (metrics_) metrics_->write(step(), "test_" + name, metric.mean());
    line += fmt::format("  test {} {}", name,
                        name == "accuracy" ? fmt::format("{:.2f}%", 100 * metric.mean())
                                           : loss_text(metric.mean()));
  }
  progress_->say(line);
}

const std::vector<double>& RunLog::all_losses() {
  losses_.reduce();
  write_metrics();
  return losses_.losses();
}

std::optional<TimeSplit> RunLog::summarise_time() {
  if (step_seconds_.empty()) return std::nullopt;
  const TimeSplit split = split_time(group_, steady(step_seconds_), steady(blocked_seconds_));
  if (progress_ && group_.size() > 1) progress_->say(describe(split));
  return split;
}

void RunLog::summarise_restarts() {
  const RestartCosts costs = tally_.costs();
  if (!progress_ || costs.restarts == 0) return;
  progress_->say(fmt::format("restarts: {}, steps redone: {}, useful time: {:.1f}%", costs.restarts,
                             costs.steps_redone, 100 * costs.useful_share));
}

void RunLog::write_report(const std::filesystem::path& path, const std::optional<TimeSplit>& time,
                          const train::MetricSums& test, const Tensors& parameters) {
  const Report report{
      .losses = all_losses(),
      .step_seconds = step_seconds_,
      .time = time,
      .test = test,
      .peak_rss_kib = all_gather_number(group_, peak_rss_kib()),
      .parameter_checksums = all_gather_number<std::int64_t>(group_, checksum(parameters)),
      .costs = tally_.costs()};
  on_rank_zero(group_, [&] { save_text(path, to_json(report)); });
}

/// Writes the steps whose losses have been reduced since the last call.
void RunLog::write_metrics() {
  if (std::ssize(losses_.losses()) < step()) return;
  const std::vector<double> rates = std::exchange(unwritten_rates_, {});
  if (!metrics_) return;
  std::int64_t at = step() - std::ssize(rates);
  for (const double lr : rates) {
    metrics_->write(at, "loss", losses_.losses()[at]);
    metrics_->write(at, "lr", lr);
    metrics_->write(at, "step_ms", 1000 * step_seconds_[at - length_.first_step]);
    ++at;
  }
}

}  // namespace lockstep::detail
