#include <lockstep/array/cuda/memory.h>

namespace lockstep::detail::cuda {
namespace {

/// Running out is no failure yet: the allocator empties its cache and asks again.
bool was_granted(cudaError_t status, std::string_view call) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // Or cuBLAS would find it, and take it for its own.
    return false;
  }
  check(status, call);
  return true;
}

}  // namespace

SystemMemory device_memory(int device, cudaStream_t stream) {
  const auto acquire = [=](std::size_t bytes) {
    const DeviceGuard guard(device);
    void* block = nullptr;
    return was_granted(cudaMalloc(&block, bytes), "cudaMalloc") ? block : nullptr;
  };
  const auto release = [=](void* block, std::size_t /*bytes*/) {
    const DeviceGuard guard(device, std::nothrow);
    cudaStreamSynchronize(stream);  // cudaFree may wait by itself, but does not promise to.
    cudaFree(block);
  };
  return {acquire, release};
}

SystemMemory pinned_memory(int device) {
  const auto acquire = [=](std::size_t bytes) {
    const DeviceGuard guard(device);
    void* block = nullptr;
    const unsigned flags = cudaHostAllocPortable | cudaHostAllocMapped;
    return was_granted(cudaHostAlloc(&block, bytes, flags), "cudaHostAlloc") ? block : nullptr;
  };
  const auto release = [=](void* block, std::size_t /*bytes*/) {
    const DeviceGuard guard(device, std::nothrow);
    cudaFreeHost(block);
  };
  return {acquire, release};
}

}  // namespace lockstep::detail::cuda
