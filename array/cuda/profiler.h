// The profile that LOCKSTEP_CUDA_PROFILE asks for: a line for each kernel, with the op that it
// works for, the bytes of its arrays, and its milliseconds between two CUDA events.
#pragma once

#include <deque>
#include <fstream>
#include <mutex>
#include <string>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/cuda/api.h>

namespace lockstep::detail::cuda {

/// It is not final, since liblockstep_nvidia.so can call it only through its vtable.
class EventProfiler : public Profiler {
 public:
  /// Null unless the variable names a file. Several GPUs and processes may append to one.
  static std::unique_ptr<EventProfiler> from_environment(int device, cudaStream_t);

  EventProfiler(int device, cudaStream_t, const std::string& path);

  EventHandle begin() override;
  void end(std::string_view op, const EventHandle& begun, std::int64_t bytes) override;
  /// Writes the lines of the kernels that have run. It does not wait for the others.
  void write_finished();

 private:
  struct Span {
    std::string op;
    std::int64_t bytes;
    EventHandle start;
    EventHandle end;
  };

  int device_;
  cudaStream_t stream_;
  std::mutex mutex_;
  std::deque<Span> spans_;
  std::ofstream file_;
};

}  // namespace lockstep::detail::cuda
