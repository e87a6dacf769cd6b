#include <algorithm>
#include <cmath>

#include <lockstep/autograd/ops/support.h>
#include <lockstep/nn/clip.h>

namespace lockstep::nn {
namespace {

Tensors gradients_of(const char* op, const Tensors& parameters, double limit) {
  if (!(limit >= 0)) detail::fail("{}: the limit must be at least 0, not {}", op, limit);
  Tensors gradients;
  for (const Tensor& parameter : parameters) {
    if (Tensor grad = parameter.grad(); grad.defined()) gradients.push_back(std::move(grad));
  }
  return gradients;
}

constexpr const char* clip_op = "clip_grad_norm_";

/// The arrays for a multi-tensor kernel, which are all on the device of `beside`. `Use` is Array
/// for a kernel that reads them, and Output for one that writes.
template <class Use>
std::vector<Array> listed(const Tensors& tensors, const Array& beside) {
  std::vector<Array> arrays;
  for (const Tensor& tensor : tensors) {
    arrays.push_back(detail::array_of(tensor));
    detail::prepare_launch(clip_op, Use(arrays.back()), beside);
  }
  return arrays;
}

Tensor norm_of(const Tensors& gradients) {
  const Tensor squares = zeros({}, {Dtype::float64, gradients[0].device()});
  detail::dispatch(clip_op, &detail::OpKernels::foreach_sum_of_squares,
                   listed<Array>(gradients, squares), detail::Output(squares));
  return sqrt(squares);
}

Tensor scaled_norm_of(const Tensors& gradients, double scale) {
  const Tensor squares = zeros({}, {Dtype::float64, gradients[0].device()});
  for (const Tensor& gradient : gradients) {
    detail::add_sum_of_squares(clip_op, squares, gradient.to(Dtype::float64) * scale);
  }
  return sqrt(squares);
}

/// The squares are summed in float64, so only those of float64 gradients can overflow.
Tensor norm_without_overflow(const Tensors& gradients) {
  Tensor norm = norm_of(gradients);
  if (std::ranges::count(gradients, Dtype::float64, &Tensor::dtype) == 0) return norm;
  if (norm.device() == Device() && std::isfinite(norm.item<double>())) return norm;
  constexpr double scale = 0x1p-600;
  return where(isfinite(norm), norm, scaled_norm_of(gradients, scale) / scale);
}

}  // namespace

Tensor clip_grad_norm_(const Tensors& parameters, double max_norm) {
  const NoGrad unrecorded;
  const Tensors gradients = gradients_of(clip_op, parameters, max_norm);
  if (gradients.empty()) return zeros({}, {Dtype::float64});
  Tensor norm = norm_without_overflow(gradients);
  const Tensor factor = clamp(max_norm / (norm + 1e-6), 0.0, 1.0);
  // On any other device, looking at the factor would mean waiting for it.
  if (factor.device() == Device() && factor.item<double>() == 1) return norm;
  detail::dispatch(clip_op, &detail::OpKernels::foreach_scale,
                   listed<detail::Output>(gradients, factor), factor);
  return norm;
}

void clip_grad_value_(const Tensors& parameters, double limit) {
  const NoGrad unrecorded;
  for (const Tensor& gradient : gradients_of("clip_grad_value_", parameters, limit)) {
    gradient.clamp_(-limit, limit);
  }
}

}  // namespace lockstep::nn
