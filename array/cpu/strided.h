// Walks several strided arrays of one shape together.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <lockstep/array/array.h>
#include <lockstep/array/geometry.h>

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
  explicit StridedWalk(const std::array<const Array*, count>& arrays) {
    std::array<Shape, count> strides;
    for (std::size_t i = 0; i < count; ++i) {
      if (!arrays[i]->defined()) continue;
      strides[i] = arrays[i]->strides();
      origins_[i] = arrays[i]->template data<std::byte>();
      element_bytes_[i] = static_cast<std::int64_t>(size_of(arrays[i]->dtype()));
    }
    const Shape shape = arrays[0]->shape();
    const Shape order = memory_order(strides[0]);
    for (std::size_t place = order.size(); place-- > 0;) {
      const auto dim = static_cast<std::size_t>(order[place]);
      if (shape[dim] == 1) continue;
      Axis axis{.size = shape[dim]};
      for (std::size_t i = 0; i < count; ++i)
        axis.strides[i] = strides[i].empty() ? 0 : strides[i][dim];
      add_outer(axis);
    }
    if (depth_ == 0) add_outer({.size = 1});
  }

  /// Calls visit(runs, length) for elements `begin` to `end` of the walk, `longest` at a time.
  template <class Visit>
  void for_each_run(std::int64_t begin, std::int64_t end, std::int64_t longest,
                    const Visit& visit) const {
    if (begin >= end) return;
    std::array<std::int64_t, Shape::max_size> position{};
    std::int64_t rest = begin;
    for (std::size_t axis = 0; axis < depth_; ++axis) {
      position[axis] = rest % axes_[axis].size;
      rest /= axes_[axis].size;
    }
    while (begin < end) {
      const std::int64_t length = std::min({axes_[0].size - position[0], end - begin, longest});
      visit(runs_at(position), length);
      begin += length;
      position[0] += length;
      for (std::size_t axis = 0; axis + 1 < depth_ && position[axis] == axes_[axis].size; ++axis) {
        position[axis] = 0;
        ++position[axis + 1];
      }
    }
  }

 private:
  struct Axis {
    std::int64_t size = 0;
    std::array<std::int64_t, count> strides{};
  };

  /// An axis that continues the one inside it, in every array, merges with it.
  void add_outer(const Axis& outer) {
    bool continues = depth_ > 0;
    for (std::size_t i = 0; continues && i < count; ++i) {
      continues = outer.strides[i] == axes_[depth_ - 1].strides[i] * axes_[depth_ - 1].size;
    }
    if (continues) {
      axes_[depth_ - 1].size *= outer.size;
    } else {
      axes_[depth_++] = outer;
    }
  }

  Runs runs_at(const std::array<std::int64_t, Shape::max_size>& position) const {
    Runs runs;
    for (std::size_t i = 0; i < count; ++i) {
      std::int64_t offset = 0;
      for (std::size_t axis = 0; axis < depth_; ++axis) {
        offset += position[axis] * axes_[axis].strides[i];
      }
      runs[i] = {origins_[i] + offset * element_bytes_[i], axes_[0].strides[i]};
    }
    return runs;
  }

  std::array<std::byte*, count> origins_{};
  std::array<std::int64_t, count> element_bytes_{};
  std::array<Axis, Shape::max_size> axes_;  ///< Innermost first.
  std::size_t depth_ = 0;
};

}  // namespace lockstep::detail::cpu
