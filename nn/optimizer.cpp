#include <algorithm>
#include <cmath>
#include <unordered_set>

#include <lockstep/array/fail.h>
#include <lockstep/array/timeline.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/sink.h>
#include <lockstep/autograd/tensor_impl.h>
#include <lockstep/nn/optimizer.h>

namespace lockstep::optim {
namespace {

using detail::fail;

double checked_rate(const char* op, double lr) {
  if (!std::isfinite(lr) || lr < 0)
    fail("{}: the learning rate must be at least 0, not {}", op, lr);
  return lr;
}

}  // namespace

Optimizer::Optimizer(Tensors parameters, double lr) { add_group(std::move(parameters), lr); }
Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::add_group(Tensors parameters, double lr) {
  checked_rate("Optimizer", lr);
  std::unordered_set<const void*> seen;
  for (const Member& member : members_) seen.insert(&detail::impl_of(member.parameter));
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const Tensor& parameter = parameters[index];
    if (!parameter.defined() || !parameter.is_leaf()) {
      fail("Optimizer: parameter {} is not a leaf, so it would never have a gradient", index);
    }
    if (!seen.insert(&detail::impl_of(parameter)).second) {
      fail("Optimizer: parameter {} (shape {}) is given twice", index, parameter.shape());
    }
  }
  for (Tensor& parameter : parameters) members_.push_back({std::move(parameter), rates_.size()});
  rates_.push_back({lr, 1});
  if (rates_.size() > 1) set_lr(rates_.size() - 1, lr);
}

void Optimizer::step() {
  const detail::Span span(detail::SpanKind::optimizer, "optimizer step");
  detail::for_each_with_leaf(members_, &Member::parameter, [](const Member& member) {
    if (const auto sink = detail::impl_of(member.parameter).sink.lock()) sink->require_complete();
  });
  const NoGrad unrecorded;
  detail::for_each_with_leaf(members_, &Member::parameter, [this](Member& member) {
    if (const auto sink = detail::impl_of(member.parameter).sink.lock()) sink->count_step();
    const Tensor grad = member.parameter.grad();
    if (!grad.defined()) return;
    update({member.parameter, grad, member.group, rates_[member.group].lr, ++member.steps,
            member.state});
  });
  finish_step();
}

void Optimizer::zero_grad() {
  detail::for_each_with_leaf(members_, &Member::parameter,
                             [](const Member& member) { member.parameter.set_grad({}); });
}

void Optimizer::set_lr(double lr) {
  checked_rate("set_lr", lr);
  for (Rate& rate : rates_) rate.lr = lr * rate.proportion;
}

void Optimizer::set_lr(std::size_t group, double lr) {
  require_group("set_lr", group);
  rates_[group].lr = checked_rate("set_lr", lr);
  if (rates_[0].lr == 0) return;
  for (Rate& rate : rates_) rate.proportion = rate.lr / rates_[0].lr;
}

double Optimizer::lr(std::size_t group) const {
  require_group("lr", group);
  return rates_[group].lr;
}

Tensors Optimizer::parameters() const {
  Tensors parameters(members_.size());
  std::ranges::transform(members_, parameters.begin(), &Member::parameter);
  return parameters;
}

void Optimizer::require_group(const char* op, std::size_t group) const {
  if (group >= rates_.size()) fail("{}: there is no group {}, only {}", op, group, rates_.size());
}

}  // namespace lockstep::optim
