#pragma once

#include <cstddef>

#include <lockstep/array/device.h>

namespace lockstep {

struct MemoryStats {
  std::size_t live_bytes = 0;          ///< Held by arrays.
  std::size_t peak_bytes = 0;          ///< The most that was live since reset_peak_memory().
  std::size_t cached_bytes = 0;        ///< Freed, and kept for reuse.
  std::size_t system_allocations = 0;  ///< Requests that the cache could not serve.
};

MemoryStats memory_stats(Device = {});
void reset_peak_memory(Device = {});
/// Gives cached memory back to the system.
void empty_cache(Device = {});

}  // namespace lockstep
