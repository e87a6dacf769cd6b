// What a launch must satisfy on compute capability 8.0.

#include <cuda_runtime.h>

#include "devices.h"
#include "errors.h"
#include "grid.h"
#include "heap.h"
#include "streams.h"

namespace cuda_host {
namespace {

constexpr dim3 largest_grid(2'147'483'647, 65'535, 65'535);
constexpr dim3 largest_block(1024, 1024, 64);
constexpr unsigned most_threads = 1024;

bool is_within(dim3 extent, dim3 limit) {
  return extent.x >= 1 && extent.x <= limit.x && extent.y >= 1 && extent.y <= limit.y &&
         extent.z >= 1 && extent.z <= limit.z;
}

bool kernel_can_use(const void* pointer) {
  const Place place = locate(pointer, 0);
  return pointer == nullptr || place.kind == Place::Kind::pinned ||
         (place.kind == Place::Kind::device && can_reach(current_device(), place.device));
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, std::initializer_list<const void*> pointers,
                   std::function<void()> thread) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (!is_within(grid, largest_grid) || !is_within(block, largest_block) ||
      block.x * block.y * block.z > most_threads) {
    return refuse(cudaErrorInvalidConfiguration, "no GPU runs {}x{}x{} blocks of {}x{}x{}", grid.x,
                  grid.y, grid.z, block.x, block.y, block.z);
  }
  if (config.dynamicSmemBytes > 0 || config.numAttrs > 0) {
    return refuse(cudaErrorInvalidValue, "the host has no dynamic shared memory or attributes");
  }

  const auto lock = lock_devices();
  Queue* queue = queue_of(config.stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  if (queue->device() != current_device()) {
    return refuse(cudaErrorInvalidResourceHandle, "GPU {} is current, but the stream is GPU {}'s",
                  current_device(), queue->device());
  }
  for (const void* pointer : pointers) {
    if (!kernel_can_use(pointer)) {
      return refuse(cudaErrorInvalidValue, "GPU {} cannot reach {}", current_device(), pointer);
    }
  }
  enqueue_kernel(*queue, [=, thread = std::move(thread)] { run_grid(grid, block, thread); });
  return cudaSuccess;
}

}  // namespace cuda_host
