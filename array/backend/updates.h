// The optimizers' arithmetic, on every device. An update is called once for each element.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/core/host_device.h>

namespace lockstep::detail {

/// The running average of a dead unit decays into the subnormal numbers and stays there, where a
/// CPU's arithmetic is many times slower.
template <class T>
ANY_DEVICE T flush_subnormal(T value) {
  return std::abs(value) < std::numeric_limits<T>::min() ? 0 : value;
}

/// Without decay the weight is left out, since 0 times an infinite weight, as in a mask, is NaN.
template <class T>
ANY_DEVICE T with_decay(T grad, T decay, T weight) {
  return grad + decay * (decay == 0 ? 0 : weight);
}

template <class T, bool has_momentum>
class SgdUpdate {
 public:
  SgdUpdate() = default;
  SgdUpdate(const SgdStep& step, const Array& grad, const Output& velocity, const Output& weight)
      : grad_(grad.data<T>()),
        velocity_(has_momentum ? velocity.data<T>() : nullptr),
        weight_(weight.data<T>()),
        lr_(static_cast<T>(step.lr)),
        momentum_(static_cast<T>(step.momentum)),
        decay_(static_cast<T>(step.weight_decay)),
        nesterov_(step.nesterov) {}

  ANY_DEVICE void operator()(std::int64_t i) const {
    const T slope = with_decay(grad_[i], decay_, weight_[i]);
    if constexpr (has_momentum) {
      const T speed = flush_subnormal(momentum_ * velocity_[i] + slope);
      velocity_[i] = speed;
      weight_[i] -= lr_ * (nesterov_ ? slope + momentum_ * speed : speed);
    } else {
      weight_[i] -= lr_ * slope;
    }
  }

 private:
  const T* grad_;
  T* velocity_;
  T* weight_;
  T lr_;
  T momentum_;
  T decay_;
  bool nesterov_;
};

template <class T>
class AdamUpdate {
 public:
  AdamUpdate() = default;
  AdamUpdate(const AdamStep& step, const Array& grad, const Output& mean, const Output& square,
             const Output& weight)
      : grad_(grad.data<T>()),
        mean_(mean.data<T>()),
        square_(square.data<T>()),
        weight_(weight.data<T>()),
        rate_(static_cast<T>(step.lr / (1 - std::pow(step.beta1, step.number)))),
        correction_(static_cast<T>(1 / std::sqrt(1 - std::pow(step.beta2, step.number)))),
        shrink_(static_cast<T>(1 - step.lr * step.decoupled_decay)),
        decay_(static_cast<T>(step.coupled_decay)),
        mean_gain_(static_cast<T>(1 - step.beta1)),
        square_gain_(static_cast<T>(1 - step.beta2)),
        beta2_(static_cast<T>(step.beta2)),
        eps_(static_cast<T>(step.eps)) {}

  ANY_DEVICE void operator()(std::int64_t i) const {
    const T old = weight_[i];
    const T slope = with_decay(grad_[i], decay_, old);
    const T m = flush_subnormal(mean_[i] + mean_gain_ * (slope - mean_[i]));
    const T v = flush_subnormal(beta2_ * square_[i] + square_gain_ * slope * slope);
    mean_[i] = m;
    square_[i] = v;
    weight_[i] = old * shrink_ - rate_ * m / (std::sqrt(v) * correction_ + eps_);
  }

 private:
  const T* grad_;
  T* mean_;
  T* square_;
  T* weight_;
  T rate_;
  T correction_;
  T shrink_;
  T decay_;
  T mean_gain_;
  T square_gain_;
  T beta2_;
  T eps_;
};

}  // namespace lockstep::detail
