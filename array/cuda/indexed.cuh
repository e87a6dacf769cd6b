// Checking indices inside a kernel.
#pragma once

#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {

/// The dimension of a table that indices pick from.
struct IndexedDim {
  /// Whether the index is in range. If not, the host hears of it at its next wait.
  __device__ bool admits(std::int64_t index) const {
    if (index >= 0 && index < size) return true;
    // Reading first saves an atomic over PCIe from each of many failing threads.
    const volatile int& state = fault->state;
    if (state == IndexFault::clear && atomicCAS(&fault->state, IndexFault::clear,
                                                IndexFault::being_written) == IndexFault::clear) {
      fault->op = op;
      fault->index = index;
      fault->size = size;
      __threadfence_system();
      atomicExch(&fault->state, IndexFault::written);
    }
    return false;
  }

  std::int64_t size;
  std::int64_t stride;
  const char* op;
  IndexFault* fault;
};

}  // namespace lockstep::detail::cuda
