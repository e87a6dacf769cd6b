#include <cstdlib>

#include <lockstep/array/cuda/profiler.h>
#include <lockstep/base/fail.h>

namespace lockstep::detail::cuda {

std::unique_ptr<EventProfiler> EventProfiler::from_environment(int device, cudaStream_t stream) {
  const char* path = std::getenv("LOCKSTEP_CUDA_PROFILE");
  if (path == nullptr || *path == '\0') return nullptr;
  return std::make_unique<EventProfiler>(device, stream, path);
}

EventProfiler::EventProfiler(int device, cudaStream_t stream, const std::string& path)
    : device_(device), stream_(stream), file_(path, std::ios::app) {
  if (!file_) fail("LOCKSTEP_CUDA_PROFILE: {} cannot be written", path);
}

EventHandle EventProfiler::begin() {
  return std::make_shared<StreamEvent>(device_, stream_, cudaEventDefault);
}

void EventProfiler::end(std::string_view op, const EventHandle& begun, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  spans_.push_back({std::string(op), bytes, begun, begin()});
}

void EventProfiler::write_finished() {
  const std::scoped_lock lock(mutex_);
  const DeviceGuard guard(device_);
  for (; !spans_.empty() && spans_.front().end->is_reached(); spans_.pop_front()) {
    const Span& span = spans_.front();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, native_event(span.start), native_event(span.end)),
          "cudaEventElapsedTime");
    file_ << fmt::format("{}\t{}\t{:.4f}\n", span.op, span.bytes, milliseconds) << std::flush;
  }
}

}  // namespace lockstep::detail::cuda
