#pragma once

#include <functional>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

/// Activation checkpointing: runs `segment`, keeps none of the tensors that it saves, and
/// recomputes them in backward.
///
/// Gradients, random draws and buffers are those of a plain call, bit for bit. Whatever `segment`
/// captures by reference must live until backward.
Tensors checkpoint(std::function<Tensors(const Tensors&)> segment, const Tensors& inputs);

}  // namespace lockstep
