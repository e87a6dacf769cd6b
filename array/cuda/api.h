// RAII wrappers of the CUDA runtime. They are inline, so that any plugin may use them.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <new>
#include <string>
#include <string_view>

#include <lockstep/array/backend/gpu_loader.h>
#include <lockstep/array/core/event.h>
#include <lockstep/array/error.h>

namespace lockstep::detail::cuda {

/// Throws unless the call named `what` succeeded.
inline void check(cudaError_t status, std::string_view what) {
  // Not fail(), since nvcc cannot compile every version of fmt.
  if (status != cudaSuccess) throw Error(std::string(what) + ": " + cudaGetErrorString(status));
}

/// Makes a GPU the calling thread's current one for a while. The program may use CUDA too.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index) : DeviceGuard(index, std::nothrow) {
    check(status_, "cudaSetDevice");
  }
  /// For destructors. At exit the runtime may be gone already, and then refuses every call.
  DeviceGuard(int index, std::nothrow_t /*tag*/) : index_(index) {
    if (index == 0) uses_first_gpu().store(true, std::memory_order_relaxed);
    cudaGetDevice(&previous_);
    status_ = cudaSetDevice(index);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    // Every thread starts on GPU 0. Always returning to it would make a context there.
    if (previous_ != index_ && (previous_ != 0 || uses_first_gpu())) cudaSetDevice(previous_);
  }

 private:
  int index_;
  int previous_ = 0;
  cudaError_t status_;
};

/// A stream that never waits for the default one.
class OwnedStream {
 public:
  /// The waiting blocks of a stream of high priority start before those of other streams.
  enum class Priority { normal, high };

  explicit OwnedStream(int device, Priority priority = Priority::normal) {
    const DeviceGuard guard(device);
    int normal = 0;
    int high = 0;
    check(cudaDeviceGetStreamPriorityRange(&normal, &high), "cudaDeviceGetStreamPriorityRange");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking,
                                       priority == Priority::high ? high : normal),
          "cudaStreamCreate");
  }
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream() { cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

/// A CUDA event, recorded on a stream when it is made.
class StreamEvent : public Event {
 public:
  StreamEvent(int device, cudaStream_t stream, unsigned flags = cudaEventDisableTiming)
      : StreamEvent(device, flags) {
    const DeviceGuard guard(device);
    check(cudaEventRecord(event_, stream), "cudaEventRecord");
  }
  StreamEvent(const StreamEvent&) = delete;
  StreamEvent& operator=(const StreamEvent&) = delete;
  ~StreamEvent() override {
    const DeviceGuard guard(device_, std::nothrow);
    cudaEventDestroy(event_);
  }

  bool is_reached() const override {
    const DeviceGuard guard(device_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
    return true;
  }
  void block_until_reached() const override {
    const DeviceGuard guard(device_);
    check(cudaEventSynchronize(event_), "cudaEventSynchronize");
  }
  cudaEvent_t get() const { return event_; }

 private:
  StreamEvent(int device, unsigned flags) : device_(device) {
    const DeviceGuard guard(device);
    check(cudaEventCreateWithFlags(&event_, flags), "cudaEventCreate");
  }

  int device_;
  cudaEvent_t event_ = nullptr;
};

/// An event that the backend of any GPU can wait for. `stream` belongs to GPU `device`.
///
/// A GPU's memory is reused in the order of its backend's stream alone. So work on another stream
/// first waits for Backend::record(), and its arrays are held until this event has been reached or
/// given to Backend::wait_for().
inline EventHandle record_event(int device, cudaStream_t stream) {
  return std::make_shared<StreamEvent>(device, stream);
}

/// For what record_event() or a GPU's Backend::record() returned.
inline cudaEvent_t native_event(const EventHandle& event) {
  return static_cast<const StreamEvent&>(*event).get();
}

/// Makes a stream's later work wait for an event of any GPU. It does not block.
inline void wait_on_stream(cudaStream_t stream, const EventHandle& event) {
  if (event) check(cudaStreamWaitEvent(stream, native_event(event), 0), "cudaStreamWaitEvent");
}

}  // namespace lockstep::detail::cuda
