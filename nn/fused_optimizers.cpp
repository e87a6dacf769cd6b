// SGD, Adam and AdamW. Each updates a parameter with one fused kernel, in one pass over memory. On
// a GPU one such kernel takes many parameters.
#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/nn/core/option_checks.h>
#include <lockstep/nn/core/update_batch.h>
#include <lockstep/nn/optimizer.h>

namespace lockstep::optim {
namespace {

using detail::Output;
using detail::require_range;
using State = std::map<std::string, Tensor>;

SgdOptions checked(const SgdOptions& options) {
  require_range("Sgd", "momentum", options.momentum);
  require_range("Sgd", "weight_decay", options.weight_decay);
  return options;
}

template <class Options>
Options checked(const char* op, const Options& options) {
  require_range(op, "beta1", options.beta1, 1);
  require_range(op, "beta2", options.beta2, 1);
  require_range(op, "eps", options.eps);
  require_range(op, "weight_decay", options.weight_decay);
  return options;
}

/// The values, contiguous and in the dtype that kernels compute in. That rarely takes a copy.
Array plain(const Tensor& tensor) {
  return detail::array_of(tensor).to(detail::compute_dtype(tensor.dtype())).contiguous();
}

/// A running average that starts at zero, and follows its weight to another device or dtype.
Output running(State& state, const std::string& name, const Array& weight) {
  Tensor& kept = state[name];
  if (!kept.defined()) kept = Tensor(Array::zeros(weight.shape(), weight.dtype(), weight.device()));
  kept = kept.to(weight.device()).to(weight.dtype());
  return Output(kept);
}

/// Runs a job, or leaves it to the optimizer's batch. `run_at_once` is its composite kernel.
template <class Job>
void submit(const char* op, const Optimizer& optimizer, const Tensor& parameter, const Job& job,
            void (*run_at_once)(const char*, std::span<const Job>)) {
  const Array& own = detail::array_of(parameter);
  const bool is_in_place = own.shares_memory_with(job.weight);
  detail::UpdateBatch* batch = detail::UpdateBatch::of(optimizer);
  if (batch != nullptr && is_in_place && own.device().kind() == Device::Kind::cuda) {
    return batch->add(op, job);
  }
  run_at_once(op, {&job, 1});
  if (!is_in_place) own.copy_(job.weight);
}

void adam_update(const char* op, const Optimizer& optimizer, const Tensor& parameter,
                 const Tensor& grad, State& state, const detail::AdamStep& step) {
  const Output weight(plain(parameter));
  const detail::AdamJob job{step, plain(grad), running(state, "exp_avg", weight),
                            running(state, "exp_avg_sq", weight), weight};
  submit(op, optimizer, parameter, job, detail::composite::foreach_adam);
}

}  // namespace

Sgd::Sgd(Tensors parameters, SgdOptions options)
    : Optimizer(std::move(parameters), options.lr), options_{checked(options)} {}

void Sgd::add_group(Tensors parameters, SgdOptions options) {
  Optimizer::add_group(std::move(parameters), checked(options).lr);
  options_.push_back(options);
}

void Sgd::update(const Update& u) {
  const SgdOptions& options = options_[u.group];
  const Output weight(plain(u.parameter));
  const Output velocity =
      options.momentum != 0 ? running(u.state, "momentum_buffer", weight) : Output(Array());
  const detail::SgdJob job{{u.lr, options.momentum, options.weight_decay, options.nesterov},
                           plain(u.grad),
                           velocity,
                           weight};
  submit("Sgd", *this, u.parameter, job, detail::composite::foreach_sgd);
}

Adam::Adam(Tensors parameters, AdamOptions options)
    : Optimizer(std::move(parameters), options.lr), options_{checked("Adam", options)} {}

void Adam::add_group(Tensors parameters, AdamOptions options) {
  Optimizer::add_group(std::move(parameters), checked("Adam", options).lr);
  options_.push_back(options);
}

void Adam::update(const Update& u) {
  const AdamOptions& options = options_[u.group];
  adam_update("Adam", *this, u.parameter, u.grad, u.state,
              {u.lr, options.beta1, options.beta2, options.eps, options.weight_decay, 0, u.step});
}

AdamW::AdamW(Tensors parameters, AdamWOptions options)
    : Optimizer(std::move(parameters), options.lr), options_{checked("AdamW", options)} {}

void AdamW::add_group(Tensors parameters, AdamWOptions options) {
  Optimizer::add_group(std::move(parameters), checked("AdamW", options).lr);
  options_.push_back(options);
}

void AdamW::update(const Update& u) {
  const AdamWOptions& options = options_[u.group];
  adam_update("AdamW", *this, u.parameter, u.grad, u.state,
              {u.lr, options.beta1, options.beta2, options.eps, 0, options.weight_decay, u.step});
}

}  // namespace lockstep::optim
