#include <lockstep/array/fail.h>
#include <lockstep/autograd/evaluate.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/autograd/tensor_impl.h>
#include <lockstep/reducer/synchronizer.h>

namespace lockstep::detail {

ParameterSink::ParameterSink(Synchronizer& owner, std::size_t index, nn::NamedTensor named)
    : owner_(owner), index_(index), name_(std::move(named.name)), parameter_(named.tensor) {}

void ParameterSink::announce(Pass& pass, bool nested) {
  owner_.enlist(pass);
  owner_.reducer().announce(index_, nested);
}

Array ParameterSink::destination() { return owner_.reducer().destination(index_); }

bool ParameterSink::may_overwrite(const Array& array) {
  return array.shares_memory_with(destination()) ||
         array.shares_memory_with(owner_.reducer().local_sum(index_));
}

void ParameterSink::receive(const Tensor& gradient) {
  if (!owner_.is_in_pass()) fail("AccumulateGrad: '{}' got a gradient outside backward", name_);
  has_history_ = has_history_ || gradient.requires_grad();
  owner_.reducer().receive(index_, gradient);
  owner_.proceed();
}

void ParameterSink::gradient_replaced() {
  if (owner_.is_in_pass()) {
    if (!owner_.reducer().local_sum(index_).defined()) return;
    fail("set_grad: the gradient of '{}' is being synchronised; change it after backward", name_);
  }
  if (parameter_.grad().defined()) return;  // withdraw() will see the change.
  owner_.reducer().set_local_sum(index_, {});
  settled_ = shown_ = {};
  has_history_ = false;
}

void ParameterSink::require_complete() const {
  if (!owner_.is_in_pass() && !owner_.reducer().local_sum(index_).defined()) return;
  fail(
      "step: the gradient of '{}' has not been synchronised. Run the last backward before a step "
      "outside no_sync(), or clear the gradient with zero_grad()",
      name_);
}

void ParameterSink::count_step() { owner_.reducer().count_step(index_); }

void ParameterSink::set_grad(Tensor grad) {
  TensorImpl& leaf = impl_of(parameter_);
  const std::scoped_lock lock(leaf.mutex);
  leaf.grad = std::move(grad);
}

void ParameterSink::take_grad_as_local() {
  shown_ = parameter_.grad();
  owner_.reducer().set_local_sum(index_, shown_);
  shown_version_ = array_of(shown_).version();
}

/// There is no telling what a change means for a settled part, which must not be averaged again.
void ParameterSink::accept_users_change() {
  if (settled_.defined()) {
    owner_.reducer().spoil(fmt::format(
        "the gradient of '{}' was changed while only partly synchronised. Change it after the "
        "last backward, or clear it with zero_grad()",
        name_));
  } else {
    take_grad_as_local();
  }
}

void ParameterSink::withdraw() {
  const Tensor grad = parameter_.grad();
  if (shown_.defined()) {
    if (!grad.is_same(shown_) || array_of(grad).version() != shown_version_) accept_users_change();
    shown_ = {};
    set_grad(std::exchange(settled_, {}));
  } else if (grad.defined() && array_of(grad).shares_memory_with(destination())) {
    impl_of(grad).array = array_of(grad).clone();
    impl_of(grad).alias = {};
  }
}

void ParameterSink::show_local_sum() {
  const Tensor sum(owner_.reducer().local_sum(index_));
  if (!sum.defined()) return;
  const NoGrad unrecorded;
  settled_ = parameter_.grad();
  set_grad(settled_.defined() ? settled_ + sum : sum);
  keep_undifferentiable();
  shown_ = parameter_.grad();
  shown_version_ = array_of(shown_).version();
}

Array ParameterSink::take_local_sum() {
  if (shown_.defined()) withdraw();
  Array sum = owner_.reducer().local_sum(index_);
  owner_.reducer().set_local_sum(index_, {});
  return sum;
}

void ParameterSink::settle(const Array& mean) {
  if (!mean.defined()) return;
  if (parameter_.grad().defined()) {
    const NoGrad unrecorded;
    accumulate_grad(impl_of(parameter_), Tensor(mean));
  } else {
    set_grad(Tensor(mean));
  }
  keep_undifferentiable();
}

/// The Reducer sums values, not histories. A gradient that has lost its history must not pass for a
/// constant.
void ParameterSink::keep_undifferentiable() {
  if (!has_history_) return;
  const std::string message = fmt::format(
      "DistributedDataParallel: the .grad of '{}' cannot be differentiated; use grad() with "
      "create_graph instead",
      name_);
  set_grad(refuse_differentiation({parameter_.grad()}, {parameter_}, message)[0]);
}

}  // namespace lockstep::detail
