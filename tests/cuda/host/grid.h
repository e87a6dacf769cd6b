#pragma once

#include <cuda_runtime.h>

namespace cuda_host {

/// Calls `thread` for every thread of every block. The caller holds lock_devices().
void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);

}  // namespace cuda_host
