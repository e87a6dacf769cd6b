#include <cmath>
#include <limits>

#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>

namespace lockstep::detail::cpu {
namespace {

/// The running average of a dead unit decays into the subnormal numbers and stays there, where
/// arithmetic is many times slower.
template <class T>
T flush_subnormal(T value) {
  return std::abs(value) < std::numeric_limits<T>::min() ? 0 : value;
}

template <class T>
void sgd_pass(const SgdStep& step, const T* grad, T* velocity, T* weight, std::int64_t count) {
  const auto lr = static_cast<T>(step.lr);
  const auto momentum = static_cast<T>(step.momentum);
  const auto decay = static_cast<T>(step.weight_decay);
  const bool nesterov = step.nesterov;
  if (velocity == nullptr) {
    for_each_item(count, 1,
                  [=](std::int64_t i) { weight[i] -= lr * (grad[i] + decay * weight[i]); });
    return;
  }
  for_each_item(count, 1, [=](std::int64_t i) {
    const T slope = grad[i] + decay * weight[i];
    const T speed = flush_subnormal(momentum * velocity[i] + slope);
    velocity[i] = speed;
    weight[i] -= lr * (nesterov ? slope + momentum * speed : speed);
  });
}

template <class T>
void adam_pass(const AdamStep& step, const T* grad, T* mean, T* square, T* weight,
               std::int64_t count) {
  const auto number = static_cast<double>(step.number);
  const auto rate = static_cast<T>(step.lr / (1 - std::pow(step.beta1, number)));
  const auto correction = static_cast<T>(1 / std::sqrt(1 - std::pow(step.beta2, number)));
  const auto shrink = static_cast<T>(1 - step.lr * step.decoupled_decay);
  const auto decay = static_cast<T>(step.coupled_decay);
  const auto mean_gain = static_cast<T>(1 - step.beta1);
  const auto square_gain = static_cast<T>(1 - step.beta2);
  const auto beta2 = static_cast<T>(step.beta2);
  const auto eps = static_cast<T>(step.eps);
  for_each_item(count, 1, [=](std::int64_t i) {
    const T old = weight[i];
    const T slope = grad[i] + decay * old;
    const T m = flush_subnormal(mean[i] + mean_gain * (slope - mean[i]));
    const T v = flush_subnormal(beta2 * square[i] + square_gain * slope * slope);
    mean[i] = m;
    square[i] = v;
    weight[i] = old * shrink - rate * m / (std::sqrt(v) * correction + eps);
  });
}

}  // namespace

void CpuKernels::sgd(const SgdStep& step, const Array& grad, const Output& velocity,
                     const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    sgd_pass<T>(step, grad.data<T>(), velocity.defined() ? velocity.data<T>() : nullptr,
                weight.data<T>(), weight.numel());
  });
}

void CpuKernels::adam(const AdamStep& step, const Array& grad, const Output& mean,
                      const Output& square, const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    adam_pass<T>(step, grad.data<T>(), mean.data<T>(), square.data<T>(), weight.data<T>(),
                 weight.numel());
  });
}

}  // namespace lockstep::detail::cpu
