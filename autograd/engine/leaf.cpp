// Leaves: where gradients end.
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/environment.h>

namespace lockstep {
namespace detail {

Edge gradient_edge(const Tensor& tensor) {
  if (const Edge& history = history_of(tensor); history.function) return history;
  TensorImpl& leaf = impl_of(tensor);
  if (!leaf.wants_grad) return {};
  const std::scoped_lock lock(leaf.mutex);
  std::shared_ptr<Function> accumulator = leaf.accumulator.lock();
  if (!accumulator) {
    accumulator = std::allocate_shared<AccumulateGrad>(TapeAllocator<AccumulateGrad>(), tensor);
    leaf.accumulator = accumulator;
  }
  return {std::move(accumulator), 0};
}

void store_grad(TensorImpl& owner, Tensor gradient) {
  // The old gradient may own a graph, so it is destroyed only after the lock is released.
  const std::scoped_lock lock(owner.mutex);
  std::swap(owner.grad, gradient);
}

void accumulate_grad(TensorImpl& owner, const Tensor& gradient) {
  const std::scoped_lock one_at_a_time(owner.accumulating);
  const Tensor sum = [&] {
    const std::scoped_lock lock(owner.mutex);
    return owner.grad;
  }();
  if (!sum.defined()) {
    if (!array_of(gradient).is_contiguous()) return store_grad(owner, gradient.contiguous());
    return store_grad(owner, is_expendable(gradient) ? gradient : gradient.clone());
  }
  const Array& memory = array_of(sum);
  if (is_grad_enabled() || sum.requires_grad() || repeats_elements(sum.shape(), memory.strides())) {
    store_grad(owner, sum + gradient);
  } else {
    map_into("AccumulateGrad", memory, functor::Add{}, memory, array_of(gradient));
  }
}

void move_leaf(const Tensor& tensor, Device device, Dtype dtype) {
  if (tensor.device() == device && tensor.dtype() == dtype) return;
  TensorImpl& leaf = impl_of(tensor);
  if (!leaf.sink.expired()) {
    fail("to: a parameter (shape {}) cannot move while DistributedDataParallel wraps it",
         tensor.shape());
  }
  const auto moved = [&](const Array& array) { return array.to(device).to(dtype); };
  leaf.array = moved(leaf.array);
  leaf.alias = {};
  ++leaf.recorded_writes;  // So that its views notice.
  leaf.accumulator.reset();
  if (leaf.grad.defined()) leaf.grad = Tensor(moved(array_of(leaf.grad)));
}

}  // namespace detail

AccumulateGrad::AccumulateGrad(Tensor variable) : variable_(std::move(variable)) {
  detail::Node& node = detail::node_of(*this);
  node.leaf = variable_;
  node.is_urgent = true;  // So that a bucket can leave as soon as its gradients exist.
  node.outputs.emplace_back(variable_);
  node.stamp();
}

std::string AccumulateGrad::name() const { return "AccumulateGrad"; }

Tensors AccumulateGrad::forward(const Tensors& /*inputs*/) { return {variable_}; }

Tensors AccumulateGrad::backward(const Tensors& grad_outputs) {
  const Tensor& gradient = grad_outputs.at(0);
  detail::TensorImpl& leaf = detail::impl_of(variable_);
  if (gradient.defined()) {
    detail::Spec(variable_).check("AccumulateGrad, for a leaf that has moved", gradient);
  }
  if (const auto sink = leaf.sink.lock()) {
    sink->receive(gradient);
  } else if (gradient.defined()) {
    if (leaf.lost_wrapper) {
      std::call_once(*leaf.lost_wrapper, detail::warn,
                     "backward: the DistributedDataParallel around this module has been "
                     "destroyed, so each rank now keeps its own gradients. Keep it alive for as "
                     "long as the module trains");
    }
    detail::accumulate_grad(leaf, gradient);
  }
  return {};
}

}  // namespace lockstep
