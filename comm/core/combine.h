// The arithmetic of a reduction on the host: an element-wise sum, minimum or maximum of N inputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// One input, with the factor that it has in a sum.
struct Term {
  const std::byte* values;
  double scale = 1;
};

/// Scales and the divisor apply to sums of floating-point values alone. A mean is such a sum.
struct Formula {
  Dtype dtype;
  ReduceOp op;
  double divisor = 1;
};

/// Reduces `count` elements of the terms, in their order, and writes the result to every output.
/// An output may be one of the terms. A term whose scale is 0 is not read.
void combine(std::span<const Term>, std::span<std::byte* const> outputs, std::int64_t count,
             Formula);

}  // namespace lockstep::detail
