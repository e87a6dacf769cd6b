// Lockstep's counterpart of each op, layer and optimizer. The names of ops and arguments are those
// of SIGNATURES in signatures.py.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include <lockstep/lockstep.h>

#include "argument.h"

namespace lockstep::opinfo {

/// Lets an op return one tensor or several.
struct Results {
  Results(const Tensor& one) : tensors{one} {}
  Results(const Tensor::WithIndices& both) : tensors{both.values, both.indices} {}
  Results(Tensors all) : tensors(std::move(all)) {}

  Tensors tensors;
};

using Op = std::function<Results(const Arg&)>;
using Table = std::map<std::string, Op>;

// clang-format off
#define OP(name, ...) {name, [](const Arg& a) -> Results { return __VA_ARGS__; }}
#define METHOD(name, ...) OP(name, a.input().__VA_ARGS__)
// clang-format on

const Table& tensor_ops();
/// Those of torch.nn.functional that take options, and "layer" and "optimize".
const Table& nn_ops();

inline PaddingMode padding_mode_named(const Arg& name) {
  using enum PaddingMode;
  return name.choice<PaddingMode>({{"zeros", zeros},
                                   {"reflect", reflect},
                                   {"reflection", reflect},
                                   {"replicate", replicate},
                                   {"border", replicate},
                                   {"circular", circular}});
}

inline GeluApproximation gelu_options(const Arg& a) {
  need(a["approximate"].text() == "none" || a["approximate"].text() == "tanh", "approximate");
  return a["approximate"].text() == "tanh" ? GeluApproximation::tanh : GeluApproximation::none;
}

}  // namespace lockstep::opinfo
