// The two kinds of memory that a GPU's allocators cache.
#pragma once

#include <lockstep/array/backend/allocator.h>
#include <lockstep/array/cuda/api.h>

namespace lockstep::detail::cuda {

/// The GPU's own. A freed block may still be in use by work that waits in `stream`.
SystemMemory device_memory(int device, cudaStream_t stream);

/// The host's, locked in place, so that every GPU can reach it by the same address.
SystemMemory pinned_memory(int device);

}  // namespace lockstep::detail::cuda
