// Arithmetic on shapes and strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include <lockstep/array/dtype.h>
#include <lockstep/array/shape.h>

namespace lockstep::detail {

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t by) {
  return (count + by - 1) / by;
}

/// A dimension's number from the front, given one that may count from the back.
int wrap_dim(std::string_view op, std::int64_t dim, const Shape&);

/// The bytes that an array needs. Refuses negative sizes and overflow.
std::size_t checked_bytes(const Shape&, Dtype);

Shape contiguous_strides(const Shape&);
/// The dimensions, from that of the largest stride to that of the smallest.
Shape memory_order(const Shape& strides);
/// Strides that leave no gaps and keep the order of `strides`.
Shape dense_strides_like(const Shape&, const Shape& strides);
/// The permutation that undoes `order`.
Shape inverse_permutation(const Shape& order);
bool repeats_elements(const Shape&, const Shape& strides);
/// How many elements lie from an array's first to just past its last.
std::int64_t extent(const Shape&, const Shape& strides);

/// All but the last two sizes.
inline Shape batch_of(const Shape& matrices) { return matrices.slice(0, matrices.size() - 2); }
inline Shape with_matrix(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

bool broadcasts_to(const Shape& from, const Shape& to);
Shape broadcast_shapes(std::string_view op, const Shape&, const Shape&);

/// `wanted`, with its -1 replaced so that it holds as many elements as `original`.
Shape resolve_reshape(const Shape& original, Shape wanted, std::string_view op = "reshape");
/// The strides with which the same memory has the shape `wanted`, if there are any.
std::optional<Shape> reshaped_strides(const Shape&, const Shape& strides, const Shape& wanted);

}  // namespace lockstep::detail
