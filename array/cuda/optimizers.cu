#include <lockstep/array/backend/updates.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/grid.cuh>
#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {
namespace {

template <class Update>
__global__ void update_elements(std::int64_t count, Update update) {
  for (const std::int64_t item : thread_items(count)) update(item);
}

template <class Update>
void run_update(const Queue& queue, std::int64_t count, const Update& update) {
  launch_items(queue, update_elements<Update>, count, update);
}

}  // namespace

void CudaKernels::sgd(const SgdStep& step, const Array& grad, const Output& velocity,
                      const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    if (velocity.defined()) {
      run_update(queue_, weight.numel(), SgdUpdate<T, true>(step, grad, velocity, weight));
    } else {
      run_update(queue_, weight.numel(), SgdUpdate<T, false>(step, grad, velocity, weight));
    }
  });
}

void CudaKernels::adam(const AdamStep& step, const Array& grad, const Output& mean,
                       const Output& square, const Output& weight) const {
  for_real(weight.dtype(), [&]<class T>() {
    run_update(queue_, weight.numel(), AdamUpdate<T>(step, grad, mean, square, weight));
  });
}

}  // namespace lockstep::detail::cuda
