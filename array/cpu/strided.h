// Walks several strided arrays of one shape together, block by block.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <lockstep/array/array.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {

/// Evenly spaced rows of evenly spaced elements. Strides are in elements.
struct Block {
  template <class T>
  T* row(std::int64_t number) const {
    return reinterpret_cast<T*>(first) + number * row_stride;
  }

  std::byte* first = nullptr;
  std::int64_t stride = 0;
  std::int64_t row_stride = 0;
};

struct BlockShape {
  bool operator==(const BlockShape&) const = default;

  std::int64_t rows;
  std::int64_t length;
};

/// Copies and converts the elements of one block to another.
using BlockCopy = void (*)(Block from, Block to, BlockShape);
BlockCopy block_copy(Dtype from, Dtype to);

/// Rows lie along the first array's innermost axis. If another array's elements lie closer along
/// another axis, a block's rows are stacked along that one, so that every cache line is used whole.
template <std::size_t count>
class BlockedWalk {
 public:
  using Blocks = std::array<Block, count>;

  /// Undefined arrays are skipped.
  BlockedWalk(const std::array<const Array*, count>& arrays, std::int64_t most_elements)
      : loops_(arrays[0]->shape(), strides_of(arrays)) {
    for (std::size_t i = 0; i < count; ++i) {
      if (!arrays[i]->defined()) continue;
      origins_[i] = arrays[i]->template data<std::byte>();
      element_bytes_[i] = static_cast<std::int64_t>(size_of(arrays[i]->dtype()));
    }
    if (arrays[0]->numel() == 0) return;
    if (loops_.depth == 1) loops_.axes[loops_.depth++].size = 1;
    const bool is_transposed = choose_second_axis();
    const std::int64_t longest =
        is_transposed ? most_elements / std::min({size(1), most_elements, side}) : most_elements;
    steps_[0] = std::min(size(0), longest < 16 ? longest : longest / 16 * 16);
    steps_[1] = std::min(size(1), most_elements / steps_[0]);
    blocks_ = 1;
    for (std::size_t axis = 0; axis < loops_.depth; ++axis) blocks_ *= blocks_along(axis);
  }

  std::int64_t blocks() const { return blocks_; }

  /// Calls visit(blocks, shape) for blocks `begin` up to `end`. They rise along every axis.
  template <class Visit>
  void for_each_block(std::int64_t begin, std::int64_t end, const Visit& visit) const {
    std::array<std::int64_t, Shape::max_size> position{};
    for (std::int64_t rest = begin, axis = 0; rest > 0; rest /= blocks_along(axis++)) {
      position[axis] = rest % blocks_along(axis) * steps_[axis];
    }
    for (; begin < end; ++begin) {
      visit(blocks_at(position), BlockShape{std::min(steps_[1], size(1) - position[1]),
                                            std::min(steps_[0], size(0) - position[0])});
      for (std::size_t axis = 0; axis < loops_.depth; ++axis) {
        position[axis] += steps_[axis];
        if (position[axis] < size(axis)) break;
        position[axis] = 0;
      }
    }
  }

  /// Calls body(begin, end) on several threads, for ranges that cover the blocks.
  template <class Body>
  void in_parallel(const Body& body) const {
    parallel_for(blocks_, grain_for(steps_[0] * steps_[1]), body);
  }

 private:
  static constexpr std::int64_t side = 32;
  static constexpr std::int64_t least_rows =
      3;  ///< Fewer, such as the parts of complex numbers, would use too little of a line.

  static std::array<Shape, count> strides_of(const std::array<const Array*, count>& arrays) {
    std::array<Shape, count> strides;
    for (std::size_t i = 0; i < count; ++i) strides[i] = arrays[i]->strides();
    return strides;
  }

  std::int64_t size(std::size_t axis) const { return loops_.axes[axis].size; }
  std::int64_t blocks_along(std::size_t axis) const {
    return axis < 2 ? divide_up(size(axis), steps_[axis]) : size(axis);
  }

  /// Returns whether an array is transposed against the first.
  bool choose_second_axis() {
    auto* const second = &loops_.axes[1];
    const auto choose = [&](auto is_wanted) {
      auto* const end = loops_.axes.data() + loops_.depth;
      auto* const found = std::find_if(second, end, is_wanted);
      if (found != end) std::rotate(second, found, found + 1);
      return found != end;
    };
    for (std::size_t i = 1; i < count; ++i) {
      std::int64_t closest = loops_.axes[0].strides[i];
      for (std::size_t axis = 1; axis < loops_.depth; ++axis) {
        const std::int64_t stride = loops_.axes[axis].strides[i];
        if (stride > 0 && size(axis) >= least_rows) closest = std::min(closest, stride);
      }
      if (closest == loops_.axes[0].strides[i]) continue;
      return choose([&](const auto& axis) { return axis.strides[i] == closest; });
    }
    // The time between tiny blocks would exceed the time in them.
    if (size(0) * size(1) < side) choose([](const auto& axis) { return axis.size >= side / 4; });
    return false;
  }

  Blocks blocks_at(const std::array<std::int64_t, Shape::max_size>& position) const {
    Blocks blocks;
    for (std::size_t i = 0; i < count; ++i) {
      std::int64_t offset = 0;
      for (std::size_t axis = 0; axis < loops_.depth; ++axis) {
        offset += position[axis] * loops_.axes[axis].strides[i];
      }
      blocks[i] = {origins_[i] + offset * element_bytes_[i], loops_.axes[0].strides[i],
                   loops_.axes[1].strides[i]};
    }
    return blocks;
  }

  Axes<count> loops_;
  std::array<std::byte*, count> origins_{};
  std::array<std::int64_t, count> element_bytes_{};
  std::array<std::int64_t, Shape::max_size> steps_{1, 1, 1, 1, 1, 1, 1, 1};
  std::int64_t blocks_ = 0;
};

}  // namespace lockstep::detail::cpu
