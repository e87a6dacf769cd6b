#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include <lockstep/array/array.h>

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

/// `lr`, multiplied by `gamma` after every `step_size` steps.
Schedule step_schedule(double lr, std::int64_t step_size, double gamma = 0.1);

/// Another schedule, scaled by a ramp that rises linearly to 1 over the first `steps`.
Schedule with_warmup(Schedule, std::int64_t steps);

struct PlateauOptions {
  bool maximize = false;  ///< Whether a higher metric is a better one.
  double factor = 0.1;
  std::int64_t patience = 10;
  double threshold = 1e-4;  ///< The relative change that counts as an improvement.
  std::int64_t cooldown = 0;
  double min_lr = 0;
};

/// A rate that falls when a metric has stopped improving. Give every rank the same metric, and add
/// the object to the SavedState.
class ReduceLROnPlateau {
 public:
  explicit ReduceLROnPlateau(double lr, PlateauOptions = {});

  void step(double metric);
  double lr() const;

  /// It holds the number of reductions, so a resumed run follows the rate that it was given.
  std::map<std::string, Array> state_dict() const;
  void load_state_dict(const std::map<std::string, Array>&);

 private:
  double first_lr_;
  PlateauOptions options_;
  double best_;
  std::int64_t reductions_ = 0;
  std::int64_t bad_steps_ = 0;
  std::int64_t cooldown_left_ = 0;
};

}  // namespace lockstep::optim
