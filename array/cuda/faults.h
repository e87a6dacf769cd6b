// How a kernel reports an index that is out of range, without the host having to wait for it.
#pragma once

#include <cstdint>

#include <lockstep/array/backend/allocator.h>

namespace lockstep::detail::cuda {

/// Lies in pinned memory. The first thread to find a bad index fills it in, and the host clears it.
struct IndexFault {
  static constexpr int clear = 0;
  static constexpr int being_written = 1;
  static constexpr int written = 2;

  int state = clear;
  const char* op = nullptr;
  std::int64_t index = 0;
  std::int64_t size = 0;
};

/// A new record for one GPU's kernels, which lasts and is watched until the process ends.
IndexFault* watched_fault(CachingAllocator& pinned);

/// Hands what the kernels of any GPU have reported so far to defer_failure().
void collect_faults();

}  // namespace lockstep::detail::cuda
