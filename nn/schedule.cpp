#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include <lockstep/base/fail.h>
#include <lockstep/nn/core/option_checks.h>
#include <lockstep/nn/schedule.h>

namespace lockstep::optim {

Schedule constant_schedule(double lr) {
  return [lr](std::int64_t /*step*/) { return lr; };
}

Schedule cosine_schedule(double lr, std::int64_t total_steps, CosineOptions options) {
  if (total_steps < 0 || options.warmup_steps < 0) {
    detail::fail("cosine_schedule: {} steps with {} of warm-up, but neither may be negative",
                 total_steps, options.warmup_steps);
  }
  const auto warmup = static_cast<double>(options.warmup_steps);
  const double falling_steps = std::max(static_cast<double>(total_steps) - warmup, 1.0);
  return [=](std::int64_t step) {
    const double taken = static_cast<double>(step) + 1;
    if (taken <= warmup) return lr * taken / warmup;
    const double progress = std::min((taken - warmup) / falling_steps, 1.0);
    const double height = (1 + std::cos(std::numbers::pi * progress)) / 2;
    return lr * std::lerp(options.final_fraction, 1.0, height);
  };
}

Schedule step_schedule(double lr, std::int64_t step_size, double gamma) {
  if (step_size < 1) detail::fail("step_schedule: step_size must be positive, not {}", step_size);
  detail::require_range("step_schedule", "gamma", gamma);
  return [=](std::int64_t step) {
    const std::int64_t reductions = step / step_size;
    return lr * std::pow(gamma, reductions);
  };
}

Schedule with_warmup(Schedule schedule, std::int64_t steps) {
  if (steps < 0) detail::fail("with_warmup: there cannot be {} steps of warm-up", steps);
  return [steps, rate = std::move(schedule)](std::int64_t step) {
    return step >= steps ? rate(step)
                         : rate(step) * static_cast<double>(step + 1) / static_cast<double>(steps);
  };
}

ReduceLROnPlateau::ReduceLROnPlateau(double lr, PlateauOptions options)
    : first_lr_(lr),
      options_(options),
      best_((options.maximize ? -1 : 1) * std::numeric_limits<double>::infinity()) {
  detail::require_range("ReduceLROnPlateau", "factor", options.factor, 1);
  detail::require_range("ReduceLROnPlateau", "threshold", options.threshold, 1);
}

void ReduceLROnPlateau::step(double metric) {
  const bool is_better = options_.maximize ? metric > best_ * (1 + options_.threshold)
                                           : metric < best_ * (1 - options_.threshold);
  if (is_better) best_ = metric;
  bad_steps_ = is_better || cooldown_left_ > 0 ? 0 : bad_steps_ + 1;
  if (cooldown_left_ > 0) --cooldown_left_;
  if (bad_steps_ <= options_.patience) return;
  ++reductions_;
  bad_steps_ = 0;
  cooldown_left_ = options_.cooldown;
}

double ReduceLROnPlateau::lr() const {
  return std::max(first_lr_ * std::pow(options_.factor, reductions_),
                  std::min(options_.min_lr, first_lr_));
}

std::map<std::string, Array> ReduceLROnPlateau::state_dict() const {
  return {
      {"best", Array::full({}, best_, Dtype::float64)},
      {"counts", Array::from_vector<std::int64_t>({reductions_, bad_steps_, cooldown_left_}, {3})}};
}

void ReduceLROnPlateau::load_state_dict(const std::map<std::string, Array>& arrays) {
  if (!arrays.contains("best") || !arrays.contains("counts") || arrays.at("counts").numel() != 3) {
    detail::fail("load_state_dict: the state is not that of a ReduceLROnPlateau");
  }
  best_ = arrays.at("best").item<double>();
  const auto counts = arrays.at("counts").to_vector<std::int64_t>();
  reductions_ = counts[0];
  bad_steps_ = counts[1];
  cooldown_left_ = counts[2];
}

}  // namespace lockstep::optim
