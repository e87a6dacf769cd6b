#pragma once

#include <lockstep/autograd/tensor.h>

namespace lockstep {

struct GradOptions {
  Tensors grad_outputs = {};  ///< One for each output. An output of one element needs none.
  bool retain_graph = false;
  bool create_graph = false;  ///< Implies retain_graph.
  bool allow_unused = false;  ///< An input that no output depends on gets an undefined tensor.
};

/// The gradient of the outputs for each input. Touches no `.grad` and fires no gradient-ready hook.
Tensors grad(const Tensors& outputs, const Tensors& inputs, GradOptions = {});

}  // namespace lockstep
