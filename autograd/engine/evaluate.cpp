// What happens at one node of the backward pass: its hooks run, then its backward(), and the
// results are checked against its inputs. At a leaf, the node is an AccumulateGrad, which gives the
// gradient to the leaf's sink, or else adds it to `.grad`.
#include <algorithm>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/inspect.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/scoped.h>
#include <lockstep/base/timeline.h>

namespace lockstep {
namespace detail {
namespace {

/// The incoming gradient that the running backward() may overwrite, if any.
thread_local const Tensor* spare_gradient = nullptr;

class NotDifferentiable final : public Function {
 public:
  NotDifferentiable(Tensor value, std::string message)
      : value_(std::move(value)), message_(std::move(message)) {}
  std::string name() const override { return "NotDifferentiable"; }
  Tensors forward(const Tensors& /*inputs*/) override { return {std::move(value_)}; }
  Tensors backward(const Tensors& /*grad_outputs*/) override { throw Error(message_); }

 private:
  Tensor value_;
  std::string message_;
};

/// An empty tensor that serves only to carry an edge into apply().
Tensor stand_in(const Edge& edge) {
  if (!edge.function) return {};
  Tensor tensor(Array::empty({0}));
  impl_of(tensor).history = edge;
  return tensor;
}

Tensors call_backward(Function& function, const Tensors& grad_outputs) {
  if (!is_grad_enabled() || !function.once_differentiable()) return function.backward(grad_outputs);
  Tensors results;
  {
    const NoGrad unrecorded;
    results = function.backward(grad_outputs);
  }
  Tensors sources = grad_outputs;
  for (const Edge& edge : node_of(function).edges) sources.push_back(stand_in(edge));
  return refuse_differentiation(
      results, sources,
      function.name() + ": it is once_differentiable, so it cannot be differentiated twice");
}

/// Whether a gradient of `shape` comes from broadcasting an input to the shape of an output.
bool was_broadcast(const Node& node, const Shape& input, const Shape& shape) {
  return broadcasts_to(input, shape) &&
         std::ranges::any_of(node.outputs, [&](const Spec& spec) { return spec.shape == shape; });
}

/// Sums each gradient over the dimensions that were broadcast, so that no op has to. Any other
/// difference from its input is an error.
void conform(const Function& function, std::string_view source, Tensors& results) {
  const Node& node = node_of(function);
  if (results.size() != node.edges.size()) {
    fail("{}: {} returned {} gradients for {} inputs", function.name(), source, results.size(),
         node.edges.size());
  }
  for (std::size_t input = 0; input < results.size(); ++input) {
    Tensor& gradient = results[input];
    if (!node.edges[input].function) gradient = {};
    if (!gradient.defined()) continue;
    const Spec& spec = spec_of(node.edges[input]);
    if (spec.shape != gradient.shape() && was_broadcast(node, spec.shape, gradient.shape())) {
      gradient = sum_to(gradient, spec.shape);
    }
    if (Spec(gradient) == spec) continue;
    spec.check(fmt::format("{}: {}, for input {}", function.name(), source, input), gradient);
  }
}

void run_prehooks(const Function& function, Tensors& grad_outputs) {
  const Node& node = node_of(function);
  node.hooks->before.for_each([&](const auto& hook) {
    Tensors replaced = hook(grad_outputs);
    if (replaced.empty()) return;
    if (replaced.size() != grad_outputs.size()) {
      fail("{}: a prehook returned {} gradients for {} outputs", function.name(), replaced.size(),
           grad_outputs.size());
    }
    for (std::size_t output = 0; output < replaced.size(); ++output) {
      if (!replaced[output].defined()) continue;
      node.outputs[output].check(function.name() + ": a prehook", replaced[output]);
      grad_outputs[output] = std::move(replaced[output]);
    }
  });
}

void run_hooks(const TensorHooks& hooks, const Spec& spec, Tensor& gradient) {
  if (!gradient.defined() || hooks.empty()) return;
  // One gradient may go to several tensors, and a hook may change it in place.
  if (!is_expendable(gradient)) gradient = gradient.clone();
  hooks.for_each([&](const auto& hook) {
    Tensor replaced = hook(gradient);
    if (!replaced.defined()) return;
    spec.check("register_hook", replaced);
    gradient = std::move(replaced);
  });
}

}  // namespace

Tensor sum_to(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape() == shape) return tensor;
  const int added = tensor.dim() - static_cast<int>(shape.size());
  Shape dims;
  for (int dim = 0; dim < tensor.dim(); ++dim) {
    if (dim < added || shape[dim - added] != tensor.size(dim)) dims.push_back(dim);
  }
  return tensor.sum(dims, true).reshape(shape);
}

Tensors refuse_differentiation(const Tensors& values, const Tensors& sources, std::string message) {
  const EnableGrad recording;
  Tensors results;
  for (const Tensor& value : values) {
    results.push_back(value.defined() ? apply<NotDifferentiable>(sources, value, message)[0]
                                      : value);
  }
  return results;
}

void run_tensor_hooks(const Function& function, Tensors& grad_outputs, bool retain) {
  const Node& node = node_of(function);
  if (node.leaf.defined()) run_hooks(impl_of(node.leaf).hooks, node.outputs[0], grad_outputs[0]);
  if (!node.hooks) return;
  for (const auto& [output, hooks] : node.hooks->on_outputs) {
    run_hooks(hooks, node.outputs[output], grad_outputs[output]);
  }
  for (const auto& [output, weak] : node.hooks->retained_outputs) {
    const auto tensor = weak.lock();
    if (!retain || !tensor || !grad_outputs[output].defined()) continue;
    accumulate_grad(*tensor, grad_outputs[output].clone());
  }
}

bool may_overwrite(const Tensor& grad_output) { return &grad_output == spare_gradient; }

Tensors evaluate(Function& function, Tensors& grad_outputs, int depth) {
  const Span span(SpanKind::compute, "backward", [&] { return function.name() + " backward"; });
  const ResidencyScope in_use;
  const Node& node = node_of(function);
  for (std::size_t output = 0; output < grad_outputs.size(); ++output) {
    if (grad_outputs[output].defined()) continue;
    const Spec& spec = node.outputs[output];
    grad_outputs[output] = Tensor(Array::zeros(spec.shape, spec.dtype, spec.device));
  }
  if (node.hooks) run_prehooks(function, grad_outputs);
  node.restore_saved();

  notify_observers({.function = function, .grad_outputs = grad_outputs, .depth = depth});
  const bool is_watched = node.hooks || is_inspected();
  const bool is_spare = !is_watched && !is_grad_enabled() && is_expendable(grad_outputs[0]);
  const Scoped offer(spare_gradient, is_spare ? grad_outputs.data() : nullptr);
  Tensors results = call_backward(function, grad_outputs);
  conform(function, "backward", results);
  notify_observers({.function = function,
                    .grad_outputs = grad_outputs,
                    .grad_inputs = &results,
                    .depth = depth});
  if (detecting_anomalies()) inspect_backward(function, grad_outputs, results);

  if (!node.hooks) return results;
  node.hooks->after.for_each([&](const auto& hook) {
    Tensors replaced = hook(results, grad_outputs);
    if (replaced.empty()) return;
    conform(function, "a hook", replaced);
    results = std::move(replaced);
  });
  return results;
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
