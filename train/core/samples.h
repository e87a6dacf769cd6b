#pragma once

#include <cstdint>
#include <span>

#include <lockstep/base/fail.h>

namespace lockstep::detail {

/// For Dataset::batch(), of a dataset of `size`.
inline void require_samples(std::span<const std::int64_t> indices, std::int64_t size) {
  for (const std::int64_t index : indices) {
    if (index < 0 || index >= size) fail("Dataset: no sample {} among {}", index, size);
  }
}

}  // namespace lockstep::detail
