// What the engine does at one node.
#pragma once

#include <lockstep/autograd/function.h>

namespace lockstep::detail {

/// Passes the gradient of each output through that tensor's hooks and, if `retain`, keeps those
/// that retain_grad() asked for.
void run_tensor_hooks(const Function&, Tensors& grad_outputs, bool retain);

/// Calls backward() with its hooks and observers, and checks what it returns.
/// `depth` is the number of backwards that this one is nested in.
Tensors evaluate(Function&, Tensors& grad_outputs, int depth);

/// `values`, with a history that leads to `sources` and throws `message` if it is followed.
Tensors refuse_differentiation(const Tensors& values, const Tensors& sources, std::string message);

/// Whether the backward that was given this very `grad_outputs[0]` may compute into its memory,
/// since nothing else can see it. That keeps a chain of element-wise gradients in the cache.
bool may_overwrite(const Tensor& grad_output);

}  // namespace lockstep::detail
