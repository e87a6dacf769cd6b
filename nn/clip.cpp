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

}  // namespace

Tensor clip_grad_norm_(const Tensors& parameters, double max_norm) {
  const NoGrad unrecorded;
  const Tensors gradients = gradients_of("clip_grad_norm_", parameters, max_norm);
  if (gradients.empty()) return zeros({}, {Dtype::float64});
  const Tensor squares = zeros({}, {Dtype::float64, gradients[0].device()});
  for (const Tensor& gradient : gradients) {
    detail::add_sum_of_squares("clip_grad_norm_", squares, gradient);
  }
  Tensor norm = sqrt(squares);
  const Tensor factor = clamp(max_norm / (norm + 1e-6), 0.0, 1.0);
  // On any other device, looking at the factor would mean waiting for it.
  if (factor.device() == Device() && factor.item<double>() == 1) return norm;
  for (const Tensor& gradient : gradients) gradient.mul_(factor);
  return norm;
}

void clip_grad_value_(const Tensors& parameters, double limit) {
  const NoGrad unrecorded;
  for (const Tensor& gradient : gradients_of("clip_grad_value_", parameters, limit)) {
    gradient.clamp_(-limit, limit);
  }
}

}  // namespace lockstep::nn
