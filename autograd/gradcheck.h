#pragma once

#include <functional>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

struct GradcheckOptions {
  double eps = 1e-6;  ///< The step of the finite differences.
  double atol = 1e-5;
  double rtol = 1e-3;
};

/// Compares the derivatives of `function`, for each input that requires grad, with central finite
/// differences. Those inputs must be float64. Throws an Error that names the first wrong entry.
void gradcheck(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
               GradcheckOptions = {});

/// The same for the derivatives of the derivatives.
void gradgradcheck(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                   GradcheckOptions = {});

}  // namespace lockstep
