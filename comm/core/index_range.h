// Ranges of indices, for cutting an array into one part for each rank.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lockstep::detail {

/// The indices from `begin` up to, but not including, `end`.
struct IndexRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t length() const { return end - begin; }
};

/// Part number `index`, when `length` is cut as evenly as it can be with the longer parts first.
inline IndexRange even_part(std::int64_t length, std::size_t parts, std::size_t index) {
  const auto count = static_cast<std::int64_t>(parts);
  const auto start = [&](std::int64_t i) {
    return (i * (length / count)) + std::min(i, length % count);
  };
  return {start(static_cast<std::int64_t>(index)), start(static_cast<std::int64_t>(index) + 1)};
}

/// The intersection of two ranges. It may be empty.
inline IndexRange overlap(IndexRange first, IndexRange second) {
  const std::int64_t begin = std::max(first.begin, second.begin);
  return {begin, std::max(begin, std::min(first.end, second.end))};
}

/// `inner`, which counts from the start of `outer`, cut off at the end of `outer`.
inline IndexRange within(IndexRange outer, IndexRange inner) {
  return {std::min(outer.begin + inner.begin, outer.end),
          std::min(outer.begin + inner.end, outer.end)};
}

}  // namespace lockstep::detail
