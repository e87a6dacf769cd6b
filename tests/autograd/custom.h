// Functions for tests, written as users write theirs.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/lockstep.h>

#include "support/reentrant.h"

namespace lockstep::test {

using Values = std::vector<double>;
using Code = std::function<Tensors(const Tensors&)>;

inline Tensor leaf(const Values& values) {
  return tensor(values, {std::ssize(values)}, {.dtype = Dtype::float64, .requires_grad = true});
}
inline Tensor scalar(double value) {
  return full({}, value, {.dtype = Dtype::float64, .requires_grad = true});
}
inline Values values(const Tensor& tensor) { return tensor.to_vector<double>(); }

/// A Function from two lambdas.
struct Custom : Function {
  Custom(Code forward_code, Code backward_code, std::string label = "Custom")
      : compute(std::move(forward_code)),
        derive(std::move(backward_code)),
        text(std::move(label)) {}
  std::string name() const override { return text; }
  Tensors forward(const Tensors& inputs) override { return compute(inputs); }
  Tensors backward(const Tensors& grads) override { return derive(grads); }

  Code compute;
  Code derive;
  std::string text;
};

inline Tensors copies(const Tensors& tensors) {
  Tensors result = tensors;
  for (Tensor& tensor : result) tensor = tensor.clone();
  return result;
}

/// Passes `x` on, and runs `backward_code` on the way back.
inline Tensor with_backward(const Tensor& x, Code backward_code) {
  return apply<Custom>({x}, copies, std::move(backward_code))[0];
}

}  // namespace lockstep::test
