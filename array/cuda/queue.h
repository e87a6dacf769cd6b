#pragma once

#include <memory>

#include <lockstep/array/backend/allocator.h>
#include <lockstep/array/cuda/api.h>
#include <lockstep/array/cuda/memory.h>

namespace lockstep::detail::cuda {

/// The stream on which a GPU computes, and the memory that is reused in that stream's order.
///
/// A block goes back to the allocator while work that uses it is still waiting. That is safe, since
/// the work of its next owner comes later in the same stream.
struct Queue {
  explicit Queue(int index)
      : device(index), stream(index), allocator(device_memory(index, stream.get())) {}

  /// Room for the kernels that are launched while it is held.
  template <class T>
  std::shared_ptr<T> scratch(std::int64_t count) {
    return std::static_pointer_cast<T>(allocator.allocate(count * sizeof(T)));
  }

  const int device;
  const OwnedStream stream;
  CachingAllocator allocator;
};

}  // namespace lockstep::detail::cuda
