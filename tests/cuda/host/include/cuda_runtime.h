// The runtime, and enough of CUDA C++ for a host compiler to build kernels and launch them.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <functional>
#include <initializer_list>
#include <source_location>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time, and all the fibers of a block are on one thread of the host.
#define __shared__ thread_local

struct uint3 {
  unsigned x, y, z;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1)
      : x(width), y(height), z(depth) {}
  unsigned x, y, z;
};

extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

/// Every thread of the block must arrive, and at the same call.
void __syncthreads(std::source_location = std::source_location::current());

// A fiber gives way only at a barrier, so plain code is atomic and in order.
inline void __threadfence_system() {}
inline int atomicExch(int* address, int value) { return std::exchange(*address, value); }
inline int atomicCAS(int* address, int expected, int value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
  struct cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace cuda_host {

cudaError_t launch(const cudaLaunchConfig_t&, std::initializer_list<const void*> pointers,
                   std::function<void()> thread);

template <class Parameter>
const void* pointer_in(const Parameter& parameter) {
  if constexpr (std::is_pointer_v<Parameter>) return parameter;
  return nullptr;
}

}  // namespace cuda_host

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "parameters travel as bytes");
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "the parameters are too large");
  return [&](Parameters... parameters) {
    return cuda_host::launch(*config, {cuda_host::pointer_in(parameters)...},
                             [=] { kernel(parameters...); });
  }(std::forward<Arguments>(arguments)...);
}
