// Streams and events: handles to queues, and to points in them.

#include "streams.h"

#include <cuda_host.h>

#include <chrono>
#include <map>

#include "devices.h"
#include "errors.h"

struct CUstream_st {
  std::shared_ptr<cuda_host::Queue> queue;
  int queries = 0;
};

struct CUevent_st {
  int device;
  cuda_host::Queue::Point captured;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;  ///< Null with timing disabled.
  int queries = 0;
};

namespace cuda_host {
namespace {

/// Owns the objects behind one kind of handle, so that a stale handle is refused and not followed.
template <class Object>
class Handles {
 public:
  Object* add(Object object) {
    auto owned = std::make_unique<Object>(std::move(object));
    Object* handle = owned.get();
    objects_.emplace(handle, std::move(owned));
    return handle;
  }
  bool contains(Object* handle) const { return objects_.contains(handle); }
  void remove(Object* handle) { objects_.erase(handle); }

 private:
  std::map<Object*, std::unique_ptr<Object>> objects_;
};

Handles<CUstream_st>& streams() { return immortal<Handles<CUstream_st>>(); }
Handles<CUevent_st>& events() { return immortal<Handles<CUevent_st>>(); }

cudaError_t check_event(cudaEvent_t event) {
  if (events().contains(event)) return cudaSuccess;
  return refuse(cudaErrorInvalidResourceHandle, "the event does not exist");
}

}  // namespace

Queue* queue_of(cudaStream_t stream) {
  if (streams().contains(stream)) return stream->queue.get();
  refuse(cudaErrorInvalidResourceHandle, "{}",
         stream == nullptr ? "the default stream is not to be used" : "the stream does not exist");
  return nullptr;
}

int device_of(cudaStream_t stream) {
  const auto lock = lock_devices();
  return streams().contains(stream) ? stream->queue->device() : -1;
}

cudaError_t enqueue_polled(cudaStream_t stream, std::function<bool()> poll) {
  const auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  queue->enqueue_polled(std::move(poll));
  return cudaSuccess;
}

}  // namespace cuda_host

using namespace cuda_host;

cudaError_t cudaDeviceSynchronize() {
  Queue::finish_device(current_device());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags > cudaStreamNonBlocking) return refuse(cudaErrorInvalidValue, "unknown stream flags");
  const auto lock = lock_devices();
  *stream = streams().add({Queue::create(current_device())});
  return cudaSuccess;
}

// A priority is a hint, and promises no order.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = lock_devices();
  if (queue_of(stream) == nullptr) return cudaErrorInvalidResourceHandle;
  streams().remove(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  if (!query(queue->end(), stream->queries)) return cudaErrorNotReady;
  stream->queries = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  const Queue::Point end = queue->end();
  lock.unlock();
  synchronize(end);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = check_event(event)) return error;
  if (flags != cudaEventWaitDefault) return refuse(cudaErrorInvalidValue, "unknown wait flags");
  queue->enqueue_wait(event->captured);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  queue->enqueue([=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if (flags > (cudaEventBlockingSync | cudaEventDisableTiming)) {
    return refuse(cudaErrorInvalidValue, "unknown event flags");
  }
  const auto lock = lock_devices();
  *event = events().add({current_device()});
  if ((flags & cudaEventDisableTiming) == 0) {
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  }
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto lock = lock_devices();
  if (const cudaError_t error = check_event(event)) return error;
  events().remove(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_devices();
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = check_event(event)) return error;
  if (event->device != queue->device()) {
    return refuse(cudaErrorInvalidResourceHandle, "an event of GPU {} is recorded on GPU {}",
                  event->device, queue->device());
  }
  if (event->time)
    queue->enqueue([time = event->time] { *time = std::chrono::steady_clock::now(); });
  *event = {event->device, queue->end(), event->time};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_devices();
  if (const cudaError_t error = check_event(event)) return error;
  return query(event->captured, event->queries) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto lock = lock_devices();
  if (const cudaError_t error = check_event(event)) return error;
  const Queue::Point captured = event->captured;
  lock.unlock();
  synchronize(captured);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto lock = lock_devices();
  for (cudaEvent_t event : {start, end}) {
    if (const cudaError_t error = check_event(event)) return error;
    if (!event->time) return refuse(cudaErrorInvalidResourceHandle, "the event has no timing");
    if (!event->captured.is_reached()) return cudaErrorNotReady;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}
