// The softmax of a row that one block reads as packs, for the kernels that fuse it with more.
#pragma once

#include <limits>

#include <lockstep/array/cuda/packs.cuh>
#include <lockstep/array/cuda/reduction.cuh>

namespace lockstep::detail::cuda {

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

/// The largest of a row of `n`, where load(span) gives a pack of it.
template <int threads, class Load>
__device__ float row_peak(std::int64_t n, const Load& load) {
  float peak = minus_infinity;
  for (const std::int64_t pack : thread_columns(packs_in(n))) {
    const PackSpan span(pack, n);
    const Pack values = load(span);
    for (int i = 0; i < pack_size; ++i) peak = i < span.count ? Larger()(peak, values[i]) : peak;
  }
  return across_block<threads>(peak, Larger());
}

/// The sum of exp(x - peak) over that row.
template <int threads, class Load>
__device__ float row_exp_sum(std::int64_t n, float peak, const Load& load) {
  return row_sum<threads>(packs_in(n), [&](std::int64_t pack) {
    const PackSpan span(pack, n);
    const Pack values = load(span);
    return pack_sum(span.count, [&](int i) { return math::exp_to_zero(values[i] - peak); });
  });
}

}  // namespace lockstep::detail::cuda
