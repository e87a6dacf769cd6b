#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/reducer/ddp/synchronizer.h>

namespace lockstep::detail {

ParameterSink::ParameterSink(Synchronizer& owner, std::size_t index, nn::NamedTensor named)
    : owner_(owner), index_(index), name_(std::move(named.name)), parameter_(named.tensor) {}

void ParameterSink::announce(Pass& pass, bool nested) {
  owner_.enlist(pass);
  owner_.reducer().announce(index_, nested);
}

Array ParameterSink::destination() { return owner_.reducer().destination(index_); }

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
  owner_.gradient_cleared();
}

void ParameterSink::require_complete() const {
  require_no_local_sum();
  if (parameter_.grad().defined()) owner_.reducer().compare_before_step(index_);
}

void ParameterSink::require_no_local_sum() const {
  if (!owner_.is_in_pass() && !owner_.reducer().local_sum(index_).defined()) return;
  fail(
      "step: the gradient of '{}' has not been synchronised. Run the last backward before a step "
      "outside no_sync(), or clear the gradient with zero_grad()",
      name_);
}

void ParameterSink::count_step() {
  owner_.reducer().count_step(index_);
  owner_.accept_step();
}

bool ParameterSink::spans_ranks() const { return owner_.group().size() > 1; }

void ParameterSink::set_grad(Tensor grad) { store_grad(impl_of(parameter_), std::move(grad)); }

/// Makes `values` the whole of `.grad`. As with no wrapper, a handle that the user took during an
/// accumulation follows the sum.
void ParameterSink::show(const Array& values) {
  Array narrow = values.to(parameter_.dtype());
  if (!held_by_user_.defined()) return set_grad(Tensor(std::move(narrow)));
  impl_of(held_by_user_).array = std::move(narrow);
  impl_of(held_by_user_).alias = {};
  set_grad(std::exchange(held_by_user_, {}));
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

bool ParameterSink::withdraw() {
  const bool has_gradient = parameter_.grad().defined();
  if (shown_.defined()) {
    const bool is_ours = parameter_.grad().is_same(shown_);
    if (!is_ours || array_of(shown_).version() != shown_version_) accept_users_change();
    const bool shows_sum_alone = is_ours && made_shown_ && !settled_.defined() && !has_history_;
    Tensor shown = std::exchange(shown_, {});
    set_grad(std::exchange(settled_, {}));
    if (shows_sum_alone && !TensorAccess::is_only_handle(shown)) held_by_user_ = std::move(shown);
  }
  // An earlier `.grad` may be an operand of this very backward.
  owner_.reducer().reclaim(index_);
  return has_gradient;
}

void ParameterSink::show_local_sum() {
  const Array sum = owner_.reducer().local_sum(index_);
  if (!sum.defined()) return;
  const NoGrad unrecorded;
  settled_ = parameter_.grad();
  show(settled_.defined() ? Array(settled_ + Tensor(sum)) : sum);
  keep_undifferentiable();
  shown_ = parameter_.grad();
  shown_version_ = array_of(shown_).version();
  made_shown_ = true;
}

Array ParameterSink::take_local_sum() {
  if (shown_.defined()) withdraw();
  held_by_user_ = {};
  Array sum = owner_.reducer().local_sum(index_);
  owner_.reducer().set_local_sum(index_, {});
  return sum;
}

void ParameterSink::settle(const Array& mean) {
  if (!mean.defined()) {
    held_by_user_ = {};
    return;
  }
  if (parameter_.grad().defined()) {
    const NoGrad unrecorded;
    accumulate_grad(impl_of(parameter_), Tensor(mean.to(parameter_.dtype())));
  } else {
    show(mean);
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
