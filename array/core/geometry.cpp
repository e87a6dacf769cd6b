#include <algorithm>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>

namespace lockstep::detail {
namespace {

/// The product of `first` and the sizes above zero, unless it overflows.
std::optional<std::int64_t> checked_product(const Shape& shape, std::int64_t first) {
  for (const std::int64_t size : shape) {
    if (size > 0 && __builtin_mul_overflow(first, size, &first)) return std::nullopt;
  }
  return first;
}

}  // namespace

int wrap_dim(std::string_view op, std::int64_t dim, const Shape& shape) {
  const auto count = static_cast<std::int64_t>(shape.size());
  if (dim < -count || dim >= count) fail("{}: shape {} has no dimension {}", op, shape, dim);
  return static_cast<int>(dim < 0 ? dim + count : dim);
}

std::size_t checked_bytes(const Shape& shape, Dtype dtype) {
  for (const std::int64_t size : shape) {
    if (size < 0) fail("Array: shape {} has a negative size", shape);
  }
  if (!checked_product(shape, static_cast<std::int64_t>(size_of(dtype)))) {
    fail("Array: shape {} of {} has more bytes than 64 bits can count", shape, dtype);
  }
  return static_cast<std::size_t>(shape.numel()) * size_of(dtype);
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

Shape memory_order(const Shape& strides) {
  Shape order;
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    order.push_back(0);
    std::size_t place = dim;
    for (; place > 0 && strides[order[place - 1]] < strides[dim]; --place)
      order[place] = order[place - 1];
    order[place] = static_cast<std::int64_t>(dim);
  }
  return order;
}

Shape dense_strides_like(const Shape& shape, const Shape& strides) {
  if (repeats_elements(shape, strides)) return contiguous_strides(shape);
  const Shape order = memory_order(strides);
  Shape dense = shape;
  std::int64_t stride = 1;
  for (std::size_t place = order.size(); place-- > 0;) {
    dense[order[place]] = stride;
    stride *= std::max<std::int64_t>(shape[order[place]], 1);
  }
  return dense;
}

Shape inverse_permutation(const Shape& order) {
  Shape inverse = order;
  for (std::size_t place = 0; place < order.size(); ++place) {
    inverse[wrap_dim("permute", order[place], order)] = static_cast<std::int64_t>(place);
  }
  return inverse;
}

bool repeats_elements(const Shape& shape, const Shape& strides) {
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (strides[dim] == 0 && shape[dim] > 1) return true;
  }
  return false;
}

std::int64_t extent(const Shape& shape, const Shape& strides) {
  if (shape.numel() == 0) return 0;
  std::int64_t last = 0;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) last += (shape[dim] - 1) * strides[dim];
  return last + 1;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.begin(), from.end(), to.end() - from.size(),
                    [](std::int64_t size, std::int64_t goal) { return size == goal || size == 1; });
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  if (a == b) return a;
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  const std::size_t skipped = result.size() - shorter.size();
  for (std::size_t dim = 0; dim < shorter.size(); ++dim) {
    if (result[skipped + dim] == 1) result[skipped + dim] = shorter[dim];
  }
  if (!broadcasts_to(shorter, result)) fail("{}: shapes {} and {} do not broadcast", op, a, b);
  return result;
}

Shape resolve_reshape(const Shape& original, Shape wanted, std::string_view op) {
  const Shape asked = wanted;
  if (auto* unknown = std::ranges::find(wanted, -1); unknown != wanted.end()) {
    *unknown = 1;
    const bool has_elements = checked_product(wanted, 1) && std::ranges::min(wanted) > 0;
    *unknown = has_elements ? original.numel() / wanted.numel() : -1;
  }
  const bool valid = std::ranges::all_of(wanted, [](std::int64_t size) { return size >= 0; });
  if (!valid || !checked_product(wanted, 1) || wanted.numel() != original.numel()) {
    fail("{}: shape {}, of {} elements, cannot become {}", op, original, original.numel(), asked);
  }
  return wanted;
}

std::optional<Shape> reshaped_strides(const Shape& shape, const Shape& strides,
                                      const Shape& wanted) {
  if (shape.numel() <= 1) return contiguous_strides(wanted);
  // From the back, each new dimension is cut from a run of evenly spaced elements. A run grows by
  // the next old dimension only if that continues it.
  Shape result = wanted;
  std::size_t unused_dims = shape.size();
  std::int64_t run_length = 1;
  std::int64_t run_stride = 1;
  for (std::size_t dim = wanted.size(); dim-- > 0;) {
    while (run_length % wanted[dim] != 0) {
      const std::size_t next = --unused_dims;
      if (shape[next] == 1) continue;
      if (run_length == 1) run_stride = strides[next];
      if (strides[next] != run_stride * run_length) return std::nullopt;
      run_length *= shape[next];
    }
    result[dim] = run_stride;
    run_stride *= wanted[dim];
    run_length /= wanted[dim];
  }
  return result;
}

}  // namespace lockstep::detail
