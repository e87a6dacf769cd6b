#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include <lockstep/array/array.h>
#include <lockstep/array/cuda/queue.h>

namespace lockstep::detail::cuda {

/// Copies between the host and one GPU. They pass through pinned memory, since a copy from any
/// other kind may wait for the stream. Any thread may call it.
class Staging {
 public:
  Staging(Queue& queue, CachingAllocator& pinned)
      : queue_(queue), pinned_(pinned), side_stream_(queue.device) {}

  /// In the queue's order. It blocks only when the host is very far ahead of the GPU.
  void upload(const Array& host, const Array& fresh);

  // Beside the queue, whose work on the array must be over. Both block until they are done.
  Array read_now(const Array&);
  void write_now(const Array& host, const Array&);

 private:
  struct Upload {
    std::shared_ptr<void> memory;
    std::size_t bytes;
    EventHandle end;
  };

  void retire_uploads();
  void copy_now(const Array& source, const Array& destination, cudaMemcpyKind);

  Queue& queue_;
  CachingAllocator& pinned_;
  OwnedStream side_stream_;
  std::mutex mutex_;
  std::deque<Upload> uploads_;  ///< Whose memory the GPU may have yet to read. Oldest first.
  std::size_t uploading_bytes_ = 0;
};

}  // namespace lockstep::detail::cuda
