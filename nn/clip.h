#pragma once

#include <lockstep/autograd/tensor.h>

namespace lockstep::nn {

/// Scales the gradients so that their joint Euclidean norm is at most `max_norm`.
/// Returns the norm that they had, as float64.
Tensor clip_grad_norm_(const Tensors& parameters, double max_norm);

/// Clamps each element of the gradients to within `limit` of zero.
void clip_grad_value_(const Tensors& parameters, double limit);

}  // namespace lockstep::nn
