// RMSprop and Muon, which are composed of ops.
#include <algorithm>
#include <cmath>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/autocast.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/nn/core/option_checks.h>
#include <lockstep/nn/optimizer.h>

namespace lockstep::optim {
namespace {

using detail::require_range;

/// An entry of a parameter's state that starts as zeros, and follows the parameter if that moves.
Tensor average_for(const Tensor& parameter, Tensor& kept) {
  kept = kept.defined() ? kept.to(parameter.device()).to(parameter.dtype()) : zeros_like(parameter);
  return kept;
}

RMSpropOptions checked(const RMSpropOptions& options) {
  require_range("RMSprop", "alpha", options.alpha, 1);
  require_range("RMSprop", "eps", options.eps);
  require_range("RMSprop", "weight_decay", options.weight_decay);
  require_range("RMSprop", "momentum", options.momentum);
  return options;
}

MuonOptions checked(const MuonOptions& options) {
  require_range("Muon", "weight_decay", options.weight_decay);
  require_range("Muon", "momentum", options.momentum, 1);
  require_range("Muon", "ns_steps", options.ns_steps, 100);
  return options;
}

Tensors only_matrices(Tensors parameters) {
  for (const Tensor& parameter : parameters) {
    if (parameter.dim() == 2) continue;
    detail::fail(
        "Muon: it takes only matrices. Give the parameter of shape {} to another optimizer",
        parameter.shape());
  }
  return parameters;
}

/// The quintic Newton-Schulz iteration of Jordan et al. It keeps the singular vectors, and brings
/// every singular value near 1.
Tensor orthogonalised(const Tensor& matrix, int steps) {
  if (matrix.size(0) > matrix.size(1)) return orthogonalised(matrix.t(), steps).t();
  const Autocast in_own_dtype(false);
  Tensor x = matrix / clamp_min(matrix.norm(), 1e-7);
  for (int step = 0; step < steps; ++step) {
    const Tensor gram = matmul(x, x.t());
    x = 3.4445 * x + matmul(-4.775 * gram + 2.0315 * matmul(gram, gram), x);
  }
  return x;
}

}  // namespace

RMSprop::RMSprop(Tensors parameters, RMSpropOptions options)
    : Optimizer(std::move(parameters), options.lr), options_{checked(options)} {}

void RMSprop::add_group(Tensors parameters, RMSpropOptions options) {
  Optimizer::add_group(std::move(parameters), checked(options).lr);
  options_.push_back(options);
}

void RMSprop::update(const Update& u) {
  const RMSpropOptions& options = options_[u.group];
  const auto average = [&](const char* name) { return average_for(u.parameter, u.state[name]); };
  const Tensor grad =
      options.weight_decay != 0 ? u.grad + options.weight_decay * u.parameter : u.grad;
  Tensor variance = average("square_avg").lerp_(square(grad), 1 - options.alpha);
  if (options.centered)
    variance = variance - square(average("grad_avg").lerp_(grad, 1 - options.alpha));
  Tensor direction = grad / (sqrt(variance) + options.eps);
  if (options.momentum > 0)
    direction = average("momentum_buffer").mul_(options.momentum).add_(direction);
  u.parameter.add_(direction, -u.lr);
}

Muon::Muon(Tensors parameters, MuonOptions options)
    : Optimizer(only_matrices(std::move(parameters)), options.lr), options_{checked(options)} {}

void Muon::add_group(Tensors parameters, MuonOptions options) {
  Optimizer::add_group(only_matrices(std::move(parameters)), checked(options).lr);
  options_.push_back(options);
}

void Muon::update(const Update& u) {
  const MuonOptions& options = options_[u.group];
  const Tensor momentum =
      average_for(u.parameter, u.state["momentum_buffer"]).lerp_(u.grad, 1 - options.momentum);
  const Tensor direction = options.nesterov ? lerp(u.grad, momentum, options.momentum) : momentum;
  const auto rows = static_cast<double>(u.parameter.size(0));
  const auto columns = static_cast<double>(u.parameter.size(1));
  const double scale = options.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                               : std::sqrt(std::max(1.0, rows / columns));
  u.parameter.mul_(1 - u.lr * options.weight_decay)
      .add_(orthogonalised(direction, options.ns_steps), -u.lr * scale);
}

}  // namespace lockstep::optim
