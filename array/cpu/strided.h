// Walks several strided arrays of one shape together.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <lockstep/array/array.h>
#include <lockstep/array/core/geometry.h>

namespace lockstep::detail::cpu {

/// Evenly spaced elements.
struct Run {
  std::byte* first = nullptr;
  std::int64_t stride = 0;  ///< In elements.

  template <class T>
  T& at(std::int64_t index) const {
    return reinterpret_cast<T*>(first)[index * stride];
  }
};

/// Cuts arrays into the longest runs that they have in common, in the first one's memory order.
template <std::size_t count>
class StridedWalk {
 public:
  using Runs = std::array<Run, count>;

  /// Undefined arrays are skipped.
  explicit StridedWalk(const std::array<const Array*, count>& arrays)
      : loops_(arrays[0]->shape(), strides_of(arrays)) {
    for (std::size_t i = 0; i < count; ++i) {
      if (!arrays[i]->defined()) continue;
      origins_[i] = arrays[i]->template data<std::byte>();
      element_bytes_[i] = static_cast<std::int64_t>(size_of(arrays[i]->dtype()));
    }
  }

  /// Calls visit(runs, length) for elements `begin` to `end` of the walk, `longest` at a time.
  template <class Visit>
  void for_each_run(std::int64_t begin, std::int64_t end, std::int64_t longest,
                    const Visit& visit) const {
    if (begin >= end) return;
    std::array<std::int64_t, Shape::max_size> position{};
    std::int64_t rest = begin;
    for (std::size_t axis = 0; axis < loops_.depth; ++axis) {
      position[axis] = rest % loops_.axes[axis].size;
      rest /= loops_.axes[axis].size;
    }
    while (begin < end) {
      const std::int64_t length =
          std::min({loops_.axes[0].size - position[0], end - begin, longest});
      visit(runs_at(position), length);
      begin += length;
      position[0] += length;
      for (std::size_t axis = 0;
           axis + 1 < loops_.depth && position[axis] == loops_.axes[axis].size; ++axis) {
        position[axis] = 0;
        ++position[axis + 1];
      }
    }
  }

 private:
  static std::array<Shape, count> strides_of(const std::array<const Array*, count>& arrays) {
    std::array<Shape, count> strides;
    for (std::size_t i = 0; i < count; ++i) strides[i] = arrays[i]->strides();
    return strides;
  }

  Runs runs_at(const std::array<std::int64_t, Shape::max_size>& position) const {
    Runs runs;
    for (std::size_t i = 0; i < count; ++i) {
      std::int64_t offset = 0;
      for (std::size_t axis = 0; axis < loops_.depth; ++axis) {
        offset += position[axis] * loops_.axes[axis].strides[i];
      }
      runs[i] = {origins_[i] + offset * element_bytes_[i], loops_.axes[0].strides[i]};
    }
    return runs;
  }

  Axes<count> loops_;
  std::array<std::byte*, count> origins_{};
  std::array<std::int64_t, count> element_bytes_{};
};

}  // namespace lockstep::detail::cpu
