#pragma once

#include <lockstep/autograd/function.h>

namespace lockstep::detail {

bool detecting_anomalies();

/// Remembers where `function` was called, and throws if it made a NaN out of none.
void inspect_forward(const Function& function, const Tensors& inputs, const Tensors& outputs);
void inspect_backward(const Function& function, const Tensors& grad_outputs,
                      const Tensors& grad_inputs);

}  // namespace lockstep::detail
