#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <lockstep/array/array.h>

namespace lockstep::detail {

/// The loss of every step, as a saved state holds them. Its arrays stay valid while it grows, so
/// taking one at every step copies nothing.
class LossHistory {
 public:
  /// `loss` stands for the step's until correct() brings the reduced one. It is NaN if unknown.
  void append(double loss) {
    if (losses_->size() == losses_->capacity()) {
      auto larger = std::make_shared<std::vector<double>>();
      larger->reserve(2 * losses_->size() + 1);
      larger->assign(losses_->begin(), losses_->end());
      losses_ = std::move(larger);
    }
    losses_->push_back(loss);
  }

  /// `reduced` has the losses of the first steps.
  void correct(std::span<const double> reduced) {
    for (; corrected_ < std::min(reduced.size(), losses_->size()); ++corrected_)
      (*losses_)[corrected_] = reduced[corrected_];
  }

  void restore(const Array& saved) {
    losses_ = std::make_shared<std::vector<double>>(saved.to_vector<double>());
    corrected_ = losses_->size();
  }

  const std::vector<double>& losses() const { return *losses_; }
  Array as_array() const {
    return Array::wrap(losses_->data(), {std::ssize(*losses_)}, Dtype::float64, losses_);
  }

 private:
  std::shared_ptr<std::vector<double>> losses_ = std::make_shared<std::vector<double>>();
  std::size_t corrected_ = 0;
};

}  // namespace lockstep::detail
