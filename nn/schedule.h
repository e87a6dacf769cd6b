#pragma once

#include <cstdint>
#include <functional>

namespace lockstep::optim {

/// The learning rate for a step, numbered from 0: `optimizer.set_lr(schedule(step))`.
using Schedule = std::function<double(std::int64_t step)>;

Schedule constant_schedule(double lr);

struct CosineOptions {
  std::int64_t warmup_steps = 100;
  double final_fraction = 0.1;
};

/// Linear warm-up to `lr`, then cosine decay to a fraction of it at the last step.
Schedule cosine_schedule(double lr, std::int64_t total_steps, CosineOptions = {});

}  // namespace lockstep::optim
