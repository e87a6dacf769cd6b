// What may stand between a tensor's brackets. The meanings are NumPy's and PyTorch's.
//
//   using namespace lockstep::indexing;
//   x[{Slice(), Slice(2, 5)}]       x[:, 2:5]
//   x[{ellipsis, -1, new_axis}]     x[..., -1, None]
//   x[{rows, columns}], x[x > 0]    by tensors of indices, and by a mask
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <variant>

#include <lockstep/autograd/tensor.h>

namespace lockstep::indexing {

/// `begin:end:step`. An `end` of `{}` is the end of the dimension.
struct Slice {
  explicit Slice(std::int64_t from = 0, std::optional<std::int64_t> to = {}, std::int64_t by = 1)
      : begin(from), end(to.value_or(INT64_MAX)), step(by) {}

  std::int64_t begin;
  std::int64_t end;
  std::int64_t step;
};

struct NewAxis {};
struct Ellipsis {};
inline constexpr NewAxis new_axis;
inline constexpr Ellipsis ellipsis;

}  // namespace lockstep::indexing

namespace lockstep::args {

struct Subscript {
  template <std::integral Integer>
    requires(!std::same_as<Integer, bool>)
  Subscript(Integer place) : value(static_cast<std::int64_t>(place)) {}
  Subscript(indexing::Slice slice) : value(slice) {}
  Subscript(indexing::NewAxis axis) : value(axis) {}
  Subscript(indexing::Ellipsis rest) : value(rest) {}
  Subscript(const Tensor& indices_or_mask) : value(indices_or_mask) {}

  std::variant<std::int64_t, indexing::Slice, indexing::NewAxis, indexing::Ellipsis, Tensor> value;
};

}  // namespace lockstep::args
