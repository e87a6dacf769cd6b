// In-place ops and views (PyTorch's CopySlices and rebasing of views).
//
// A recorded write replaces a tensor's history by that of the new values. A write through a view
// replaces the history of its base instead. Each view notices from a counter that its base has
// changed, and derives its own history from the base's when it is next asked for it.
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>

namespace lockstep::detail {
namespace {

/// For each element of `view`, its row-major place in `base`. With that, a view is index_select()
/// and a write through it is index_add(), whatever ops made it, and derivatives of any order
/// follow.
Tensor places_in_base(const Array& view, const Array& base) {
  const Array memory =
      Array::empty({extent(base.shape(), base.strides())}, Dtype::int64, base.device());
  ArrayAccess::view(memory, base.shape(), base.strides(), 0)
      .copy_(iota(base.numel(), base.device()).reshape(base.shape()));
  const std::int64_t offset = ArrayAccess::offset(view) - ArrayAccess::offset(base);
  return Tensor(
      ArrayAccess::view(memory, view.shape(), view.strides(), offset).reshape({view.numel()}));
}

}  // namespace

bool write_needs_history(const Tensor& target) {
  return target.requires_grad() || impl_of(target).alias.base.requires_grad();
}

void require_rewritable(std::string_view op, const Tensor& target) {
  const Alias& alias = impl_of(target).alias;
  const Tensor& base = alias.base.defined() ? alias.base : target;
  if (impl_of(base).wants_grad) {
    fail(
        "{}: a leaf that requires grad (shape {}) cannot be changed in place{}, except under "
        "NoGrad",
        op, base.shape(), alias.base.defined() ? " through a view" : "");
  }
  if (alias.base.defined() && !alias.transparent) {
    fail(
        "{}: this tensor (shape {}) is a view made under NoGrad or inside a Function, so a change "
        "in place cannot be recorded; change a clone()",
        op, target.shape());
  }
  if (Recomputation::is_outside(target)) {
    fail(
        "{}: a checkpoint's segment runs twice, so it cannot record a change to a tensor (shape "
        "{}) from outside it; return the new values instead",
        op, target.shape());
  }
  require_distinct_elements(op, array_of(target));
  require_distinct_elements(op, array_of(base));
}

void overwrite(const Tensor& target, const Tensor& value) {
  array_of(target).copy_(array_of(value));
  take_history(target, value);
}

void take_history(const Tensor& target, const Tensor& value) {
  const Tensor& base = impl_of(target).alias.base;
  if (!base.defined()) {
    set_history(target, gradient_edge(value));
    ++impl_of(target).recorded_writes;
    return;
  }

  // Only the base gets a history. This view, like every other, derives its own from that.
  const Tensor places = places_in_base(array_of(target), array_of(base));
  const Tensor blank = zeros({base.numel()}, options_like(base));
  const Tensor written = index_add(blank, 0, places, ones(places.shape(), options_like(base))) > 0;
  const Tensor merged =
      where(written, index_add(blank, 0, places, value.flatten()), base.flatten());
  set_history(base, gradient_edge(merged.reshape(base.shape())));
  ++impl_of(base).recorded_writes;
}

void follow_base(const Tensor& view) {
  TensorImpl& impl = impl_of(view);
  const Tensor& base = impl.alias.base;
  if (!impl.array.shares_memory_with(array_of(base))) {
    if (impl.history.function) {
      fail("to: a view (shape {}) was left behind when its parameter moved; take it after the move",
           view.shape());
    }
  } else if (impl.alias.transparent) {
    const EnableGrad recording;
    // A checkpoint must not count these ops, since its second run would find them already done.
    const Recomputation::Pause unseen;
    const Tensor picked =
        index_select(base.flatten(), 0, places_in_base(impl.array, array_of(base)));
    set_history(view, gradient_edge(picked.reshape(view.shape())));
  } else if (impl.history.function) {
    fail(
        "{}: its output (shape {}) shares memory with a tensor that has since been changed in "
        "place; have forward return a clone()",
        impl.history.function->name(), view.shape());
  }
  impl.alias.base_writes_seen = impl_of(base).recorded_writes;
}

}  // namespace lockstep::detail
