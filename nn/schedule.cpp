#include <algorithm>
#include <cmath>
#include <numbers>

#include <lockstep/base/fail.h>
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

}  // namespace lockstep::optim
