// Copies, which are asynchronous only as far as "API synchronization behavior" promises.

#include <cstring>
#include <vector>

#include "devices.h"
#include "errors.h"
#include "heap.h"
#include "streams.h"

using namespace cuda_host;

namespace {

cudaMemcpyKind direction_of(Place to, Place from) {
  const bool to_device = to.kind == Place::Kind::device;
  if (from.kind == Place::Kind::device) {
    return to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  }
  return to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

void expect_still_live(const void* data, std::size_t bytes) {
  if (!locate(data, bytes).is_valid()) fault("memory was freed before a copy ran");
}

void enqueue_copy(Queue& queue, void* to, const void* from, std::size_t bytes) {
  queue.enqueue([=] {
    expect_still_live(to, bytes);
    expect_still_live(from, bytes);
    std::memcpy(to, from, bytes);
  });
}

/// The caller may change pageable memory as soon as the call returns.
void enqueue_staged_copy(Queue& queue, void* to, const char* from, std::size_t bytes) {
  queue.enqueue([=, staged = std::vector(from, from + bytes)] {
    expect_still_live(to, bytes);
    std::memcpy(to, staged.data(), bytes);
  });
}

bool overlap(const void* first, const void* second, std::size_t bytes) {
  const auto a = reinterpret_cast<std::uintptr_t>(first);
  const auto b = reinterpret_cast<std::uintptr_t>(second);
  return a < b + bytes && b < a + bytes;
}

}  // namespace

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  if (bytes == 0) return cudaSuccess;

  const Place target = locate(to, bytes);
  const Place source = locate(from, bytes);
  if (to == nullptr || from == nullptr || !target.is_valid() || !source.is_valid()) {
    return refuse(cudaErrorInvalidValue, "a copy of {} bytes leaves its allocation", bytes);
  }
  if (overlap(to, from, bytes)) return refuse(cudaErrorInvalidValue, "a copy overlaps itself");
  const cudaMemcpyKind direction = direction_of(target, source);
  if (kind != cudaMemcpyDefault && kind != direction) {
    return refuse(cudaErrorInvalidValue, "a copy's kind does not match its pointers");
  }

  if (source.kind == Place::Kind::pageable) {
    enqueue_staged_copy(*queue, to, static_cast<const char*>(from), bytes);
  } else {
    enqueue_copy(*queue, to, from, bytes);
  }
  if (target.kind == Place::Kind::pageable || direction == cudaMemcpyHostToHost) {
    const Queue::Point end = queue->end();
    lock.unlock();
    synchronize(end);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                std::size_t bytes, cudaStream_t stream) {
  const auto lock = lock_devices();
  if (bytes > 0 &&
      !(locate(to, bytes).is_on(to_device) && locate(from, bytes).is_on(from_device))) {
    return refuse(cudaErrorInvalidValue, "a copy from GPU {} to GPU {} leaves their memory",
                  from_device, to_device);
  }
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  const auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  if (bytes == 0) return cudaSuccess;
  if (!locate(data, bytes).is_on(queue->device())) {
    return refuse(cudaErrorInvalidValue, "a fill leaves the memory of GPU {}", queue->device());
  }
  queue->enqueue([=] {
    expect_still_live(data, bytes);
    std::memset(data, value, bytes);
  });
  return cudaSuccess;
}
