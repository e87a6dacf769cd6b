#include <lockstep/train/logging/loss_log.h>

namespace lockstep::detail {

void LossLog::add(double loss, double count) {
  present_.loss_sum += loss * count;
  present_.count += count;
}

void LossLog::end_step() {
  constexpr std::size_t steps_per_reduction = 20;
  pending_.push_back(std::exchange(present_, {}));
  // The first loss is shown at once.
  if (!recent_loss_ || pending_.size() == steps_per_reduction) reduce();
}

void LossLog::reduce() {
  if (pending_.empty()) return;
  static_assert(sizeof(Tally) == 2 * sizeof(double));
  group_.all_reduce(Array::wrap(pending_.data(), {std::ssize(pending_), 2}, Dtype::float64));
  Tally recent;
  for (const auto [loss_sum, count] : pending_) {
    losses_.push_back(loss_sum / count);
    recent.loss_sum += loss_sum;
    recent.count += count;
  }
  recent_loss_ = recent.loss_sum / recent.count;
  pending_.clear();
}

}  // namespace lockstep::detail
