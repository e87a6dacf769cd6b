#include <ostream>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/tensor.h>

namespace lockstep {
namespace detail {

TensorImpl& TensorAccess::impl(const Tensor& tensor) {
  if (!tensor.defined()) {
    fail("Tensor: it is undefined, as a default-constructed one is, or a grad() that has none");
  }
  return *tensor.impl_;
}

const Edge& history_of(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  const Alias& alias = impl.alias;
  if (alias.base.defined() && alias.base_writes_seen != impl_of(alias.base).recorded_writes) {
    follow_base(tensor);
  }
  return impl.history;
}

void set_history(const Tensor& tensor, Edge history) {
  TensorImpl& impl = impl_of(tensor);
  if (impl.retains_grad && impl.history.function) {
    node_of(*impl.history.function).ensure_hooks().retained_outputs.erase(impl.history.output);
  }
  impl.history = std::move(history);
  if (impl.retains_grad && impl.history.function) {
    node_of(*impl.history.function).ensure_hooks().retained_outputs[impl.history.output] =
        TensorAccess::weak(tensor);
  }
}

Edge gradient_edge(const Tensor& tensor) {
  if (const Edge& history = history_of(tensor); history.function) return history;
  TensorImpl& leaf = impl_of(tensor);
  if (!leaf.wants_grad) return {};
  const std::scoped_lock lock(leaf.mutex);
  std::shared_ptr<Function> accumulator = leaf.accumulator.lock();
  if (!accumulator) {
    accumulator = std::allocate_shared<AccumulateGrad>(ArenaAllocator<AccumulateGrad>(), tensor);
    leaf.accumulator = accumulator;
  }
  return {std::move(accumulator), 0};
}

void store_grad(TensorImpl& owner, Tensor gradient) {
  // The old gradient may own a graph, so it is destroyed only after the lock is released.
  const std::scoped_lock lock(owner.mutex);
  std::swap(owner.grad, gradient);
}

void move_leaf(const Tensor& tensor, Device device, Dtype dtype) {
  if (tensor.device() == device && tensor.dtype() == dtype) return;
  TensorImpl& leaf = impl_of(tensor);
  if (!leaf.sink.expired()) {
    fail("to: a parameter (shape {}) cannot move while DistributedDataParallel wraps it",
         tensor.shape());
  }
  const auto moved = [&](const Array& array) {
    Shard* const shard = shard_of(array);
    const Array part = local_part(array).to(device).to(dtype);
    return shard != nullptr ? shard->sibling(part, array.shape(), 0) : part;
  };
  leaf.array = moved(leaf.array);
  leaf.alias = {};
  ++leaf.recorded_writes;  // Makes its views notice that they were left behind.
  leaf.accumulator.reset();
  if (leaf.grad.defined()) leaf.grad = Tensor(moved(array_of(leaf.grad)));
}

bool is_expendable(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  return TensorAccess::is_only_handle(tensor) && !impl.history.function && !impl.wants_grad &&
         is_sole_owner(impl.array);
}

}  // namespace detail

using detail::fail;
using detail::impl_of;

Tensor::Tensor(Array array) {
  if (!array.defined()) return;
  impl_ = std::make_shared<detail::TensorImpl>();
  impl_->array = detail::ArrayAccess::read_only_while(std::move(array), nullptr);
}

Tensor::operator Array() const {
  if (!defined()) return {};
  return detail::ArrayAccess::read_only_while(impl_->array,
                                              requires_grad() ? is_grad_enabled : nullptr);
}

const Array& Tensor::array() const { return detail::array_of(*this); }

bool Tensor::requires_grad() const { return defined() && (impl_->wants_grad || !is_leaf()); }

bool Tensor::is_leaf() const { return detail::history_of(*this).function == nullptr; }

std::shared_ptr<Function> Tensor::grad_fn() const { return detail::history_of(*this).function; }

Tensor Tensor::requires_grad_(bool wanted) const {
  if (!is_leaf()) {
    if (wanted) return *this;
    fail("requires_grad_: this tensor is the result of {}, not a leaf; use detach()",
         grad_fn()->name());
  }
  if (wanted && !is_floating(dtype())) {
    fail("requires_grad_: only floating-point tensors have gradients, and this one is {}", dtype());
  }
  impl_->wants_grad = wanted;
  if (wanted) impl_->alias = {};  // From here on, its history starts with itself.
  return *this;
}

Tensor Tensor::grad() const {
  const std::scoped_lock lock(impl_of(*this).mutex);
  return impl_->grad;
}

void Tensor::set_grad(const Tensor& gradient) const {
  if (gradient.defined()) detail::Spec(*this).check("set_grad", gradient);
  detail::store_grad(impl_of(*this), gradient);
  if (const auto sink = impl_->sink.lock()) sink->gradient_replaced();
}

void Tensor::retain_grad() const {
  if (!requires_grad()) fail("retain_grad: the tensor (shape {}) does not require grad", shape());
  impl_->retains_grad = true;
  detail::set_history(*this, impl_->history);
}

Tensor Tensor::detach() const { return Tensor(array()); }

HookHandle Tensor::register_hook(std::function<Tensor(const Tensor&)> hook) const {
  if (!requires_grad()) fail("register_hook: the tensor (shape {}) does not require grad", shape());
  // The first run of the checkpoint has registered this hook already.
  if (detail::Recomputation::is_second_run() && detail::Recomputation::is_outside(*this)) return {};
  if (is_leaf()) return impl_->hooks.add(std::move(hook));
  const Edge& history = impl_->history;
  return detail::node_of(*history.function)
      .ensure_hooks()
      .on_outputs[history.output]
      .add(std::move(hook));
}

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "tensor(undefined)";
  std::string text = "tensor(";
  const std::string indent(text.size(), ' ');
  for (const char character : to_string(detail::array_of(tensor))) {
    text += character;
    if (character == '\n') text += indent;
  }
  text += fmt::format(", shape={}, {}", tensor.shape(), tensor.dtype());
  if (tensor.device() != Device()) text += fmt::format(", {}", tensor.device());
  if (!tensor.is_leaf()) return text + ", grad_fn=" + tensor.grad_fn()->name() + ")";
  return text + (tensor.requires_grad() ? ", requires_grad)" : ")");
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << to_string(tensor);
}

}  // namespace lockstep
