// What the host's stand-in for CUDA offers beyond CUDA, to tests and to other stand-ins.
//
// There are two GPUs, or as many as CUDA_HOST_DEVICES says. A call that CUDA would refuse returns
// its error and says why on stderr. A fault in work that is already running aborts the process.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>

namespace cuda_host {

/// Every byte of fresh and of freed memory. It is a NaN in each floating-point type.
inline constexpr unsigned char poison = 0xff;

/// How many calls so far, on any thread, were of a kind that blocks the host on a GPU's work.
std::int64_t host_synchronizations();

/// How many kernels and calls of cuBLAS have been enqueued so far.
std::int64_t launches();

/// From now on kernels are checked and counted but not run, and memory is neither poisoned nor
/// limited. A model of any size then takes a step at once, with meaningless values.
void begin_dry_run();

/// The stream's GPU, or -1 for the default stream and for one that does not exist.
int device_of(cudaStream_t);

/// Whether all of these bytes lie in one live allocation of that GPU.
bool is_device_memory(const void* data, std::size_t bytes, int device);

/// Enqueues an operation that needs a peer. Once the stream gets there, `poll` is called until it
/// returns true. It must not block. It runs on any thread, but never beside other work of any GPU.
///
/// The peer may be waiting, so such operations cannot be put off for ever. While one is stuck the
/// others in this process are run too, and a background thread runs those that nobody asks for.
cudaError_t enqueue_polled(cudaStream_t, std::function<bool()> poll);

}  // namespace cuda_host
