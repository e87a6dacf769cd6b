// The two ways into the engine.
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad.h>

namespace lockstep {

using detail::fail;

void detail::Request::add_root(std::string_view op, const Tensor& output, const Tensor& gradient) {
  if (!output.defined()) fail("{}: the tensor is undefined", op);
  if (!output.requires_grad()) {
    fail("{}: the tensor (shape {}) does not require grad, so it has no history to follow", op,
         output.shape());
  }
  if (gradient.defined()) {
    Spec(output).check(op, gradient);
  } else if (output.numel() != 1) {
    fail("{}: a tensor of shape {} is not a scalar, so it needs a gradient to start from", op,
         output.shape());
  }
  roots.push_back(gradient_edge(output));
  seeds.push_back(gradient.defined()
                      ? gradient
                      : Tensor(Array::full(output.shape(), 1, output.dtype(), output.device())));
}

void Tensor::backward(BackwardOptions options) const { backward(Tensor(), options); }

void Tensor::backward(const Tensor& gradient, BackwardOptions options) const {
  detail::Request request{.retain_graph = options.retain_graph || options.create_graph,
                          .create_graph = options.create_graph};
  request.add_root("backward", *this, gradient);
  detail::run_backward(request);
}

Tensors grad(const Tensors& outputs, const Tensors& inputs, GradOptions options) {
  if (options.grad_outputs.empty()) options.grad_outputs.resize(outputs.size());
  if (options.grad_outputs.size() != outputs.size()) {
    fail("grad: {} grad_outputs for {} outputs", options.grad_outputs.size(), outputs.size());
  }
  detail::Request request{.retain_graph = options.retain_graph || options.create_graph,
                          .create_graph = options.create_graph};
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    request.add_root("grad", outputs[index], options.grad_outputs[index]);
  }
  auto& wanted = request.wanted.emplace();
  for (const Tensor& input : inputs) {
    if (!input.requires_grad()) fail("grad: input {} does not require grad", wanted.size());
    wanted.push_back(detail::gradient_edge(input));
  }

  Tensors gradients = detail::run_backward(request);
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    Tensor& gradient = gradients[index];
    if (!gradient.defined() && !options.allow_unused) {
      fail("grad: the outputs do not depend on input {} (shape {}); set allow_unused if that is so",
           index, inputs[index].shape());
    }
    // The caller may write to the results, so they must not share memory.
    if (gradient.defined() && !options.create_graph && !detail::is_expendable(gradient)) {
      gradient = gradient.detach().clone();
    }
  }
  return gradients;
}

}  // namespace lockstep
