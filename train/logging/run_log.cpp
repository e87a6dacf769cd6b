#include <fmt/core.h>

#include <iostream>
#include <utility>

#include <lockstep/comm/core/segments.h>
#include <lockstep/train/logging/process_status.h>
#include <lockstep/train/logging/run_log.h>

namespace lockstep::detail {

RunLog::RunLog(const Group& group, Progress::Plan plan, std::vector<double> earlier_losses,
               const std::filesystem::path& metrics_folder)
    : group_(group), plan_(plan), losses_(group, std::move(earlier_losses)) {
  on_rank_zero(group, [&] {
    if (!metrics_folder.empty()) metrics_.emplace(metrics_folder, plan.first_step, group);
    progress_.emplace(std::cout, output_reaches_terminal(), plan);
    if (step() > 0) progress_->say(fmt::format("resuming after step {}", step()));
  });
}

void RunLog::begin_step() {
  step_span_.emplace(SpanKind::compute, "step", [&] { return fmt::format("step {}", step()); });
  step_began_ = Clock::now();
  held_up_before_step_ = time_blocked();
}

void RunLog::end_step(double lr) {
  if (!step_began_) return;
  const auto seconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  losses_.end_step();
  step_seconds_.push_back(seconds_since(*step_began_));
  held_up_seconds_.push_back(
      std::chrono::duration<double>(time_blocked() - held_up_before_step_).count());
  step_began_.reset();
  step_span_.reset();
  unwritten_rates_.push_back(lr);
  if (step() == plan_.steps) losses_.reduce();
  write_metrics();
  if (progress_) progress_->update(step(), losses_.recent_loss(), seconds_since(run_began_));
}

void RunLog::add_test(const train::Evaluation& result) {
  if (metrics_) {
    metrics_->write(step(), "test_loss", result.loss());
    metrics_->write(step(), "test_accuracy", result.accuracy());
  }
  if (!progress_) return;
  const bool whole_epochs = step() > 0 && step() % plan_.steps_per_epoch == 0;
  progress_->say(fmt::format("after {} {}  test loss {:.4f}  test accuracy {:.2f}%",
                             whole_epochs ? "epoch" : "step",
                             whole_epochs ? step() / plan_.steps_per_epoch : step(), result.loss(),
                             100 * result.accuracy()));
}

const std::vector<double>& RunLog::all_losses() {
  losses_.reduce();
  write_metrics();
  return losses_.losses();
}

std::optional<TimeSplit> RunLog::sum_up_time() {
  if (step_seconds_.empty()) return std::nullopt;
  const TimeSplit split = split_time(group_, steady(step_seconds_), steady(held_up_seconds_));
  if (progress_ && group_.size() > 1) progress_->say(to_string(split));
  return split;
}

void RunLog::write_metrics() {
  if (std::ssize(losses_.losses()) < step()) return;
  const std::vector<double> rates = std::exchange(unwritten_rates_, {});
  if (!metrics_) return;
  std::int64_t at = step() - std::ssize(rates);
  for (const double lr : rates) {
    metrics_->write(at, "loss", losses_.losses()[at]);
    metrics_->write(at, "lr", lr);
    metrics_->write(at, "step_ms", 1000 * step_seconds_[at - plan_.first_step]);
    ++at;
  }
}

}  // namespace lockstep::detail
