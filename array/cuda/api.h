// The CUDA runtime in Lockstep's terms. It is all inline, so that any plugin may use it.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string_view>

#include <lockstep/array/event.h>
#include <lockstep/array/fail.h>

namespace lockstep::detail::cuda {

/// Throws unless the call named `what` succeeded.
inline void check(cudaError_t status, std::string_view what) {
  if (status != cudaSuccess) fail("{}: {}", what, cudaGetErrorString(status));
}

/// Makes a GPU the calling thread's current one for a while. The program may use CUDA too.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index) : index_(index) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    check(cudaSetDevice(index), "cudaSetDevice");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    // Every thread starts on GPU 0. Returning to it would have each rank take memory there.
    if (previous_ != index_ && previous_ != 0) cudaSetDevice(previous_);
  }

 private:
  int index_;
  int previous_ = 0;
};

/// A stream that never waits for the default one.
class OwnedStream {
 public:
  explicit OwnedStream(int device) {
    const DeviceGuard guard(device);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
  }
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  /// At exit the runtime may be gone already, and then says so. That is no failure.
  ~OwnedStream() { cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

/// The point after all the work that a stream has been given so far.
class StreamPoint : public Event {
 public:
  StreamPoint(int device, cudaStream_t stream) {
    const DeviceGuard guard(device);
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "cudaEventCreate");
    event_.reset(made);
    check(cudaEventRecord(made, stream), "cudaEventRecord");
  }

  bool is_reached() const override {
    const cudaError_t status = cudaEventQuery(get());
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
    return true;
  }
  void block_until_reached() const override {
    check(cudaEventSynchronize(get()), "cudaEventSynchronize");
  }
  cudaEvent_t get() const { return event_.get(); }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy> event_;
};

/// An event that the backend of any GPU can wait for. `stream` belongs to GPU `device`.
///
/// A GPU's memory is reused in the order of its backend's stream alone. So work on another stream
/// first waits for Backend::record(), and its arrays are held until this event has been reached or
/// given to Backend::wait_for().
inline EventHandle record_event(int device, cudaStream_t stream) {
  return std::make_shared<StreamPoint>(device, stream);
}

/// For what record_event() or a GPU's Backend::record() returned.
inline cudaEvent_t native_event(const EventHandle& event) {
  return static_cast<const StreamPoint&>(*event).get();
}

/// Has a stream's later work wait for an event of any GPU. It does not block.
inline void wait_on_stream(cudaStream_t stream, const EventHandle& event) {
  if (event) check(cudaStreamWaitEvent(stream, native_event(event), 0), "cudaStreamWaitEvent");
}

}  // namespace lockstep::detail::cuda
