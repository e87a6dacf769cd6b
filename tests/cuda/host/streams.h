#pragma once

#include <cuda_runtime_api.h>

#include "queue.h"

namespace cuda_host {

/// Null, with cudaErrorInvalidResourceHandle recorded and explained, unless the stream was created
/// and still exists. The caller holds lock_devices().
Queue* queue_of(cudaStream_t);

}  // namespace cuda_host
