#include <lockstep/array/backend/updates.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {

void CpuKernels::sgd(const SgdStep& step, const Array& grad, const Output& velocity,
                     const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    if (velocity.defined()) {
      for_each_item(weight.numel(), 1, SgdUpdate<T, true>(step, grad, velocity, weight));
    } else {
      for_each_item(weight.numel(), 1, SgdUpdate<T, false>(step, grad, velocity, weight));
    }
  });
}

void CpuKernels::adam(const AdamStep& step, const Array& grad, const Output& mean,
                      const Output& square, const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    for_each_item(weight.numel(), 1, AdamUpdate<T>(step, grad, mean, square, weight));
  });
}

}  // namespace lockstep::detail::cpu
