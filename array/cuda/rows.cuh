// Kernels in which the threads of a block work on one row together.
#pragma once

#include <cub/block/block_reduce.cuh>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/grid.cuh>

namespace lockstep::detail::cuda {

/// Calls body<threads>() with the size of block that suits rows of this length.
template <class Body>
void for_row_threads(std::int64_t length, const Body& body) {
  if (length <= 8 * warp_threads) {
    body.template operator()<warp_threads>();
  } else {
    body.template operator()<block_threads>();
  }
}

/// The same, as body<threads, T>(), for rows of float32 or float64.
template <class Body>
void for_rows(Dtype dtype, std::int64_t length, const Body& body) {
  for_real(dtype, [&]<class T>() {
    for_row_threads(length, [&]<int threads>() { body.template operator()<threads, T>(); });
  });
}

/// Combines one value from each thread of the block, in a fixed order, and gives all the result.
template <int threads, class Value, class Combine>
__device__ Value across_block(Value mine, Combine combine) {
  using BlockReduce = cub::BlockReduce<Value, threads>;
  __shared__ typename BlockReduce::TempStorage storage;
  __shared__ Value published;
  const Value in_first_thread = BlockReduce(storage).Reduce(mine, combine);
  if (threadIdx.x == 0) published = in_first_thread;
  __syncthreads();
  const Value result = published;
  __syncthreads();  // The next call reuses the shared memory.
  return result;
}

struct Plus {
  template <class Value>
  __device__ Value operator()(const Value& a, const Value& b) const {
    return a + b;
  }
};

template <int threads, class Value>
__device__ Value block_sum(Value mine) {
  return across_block<threads>(mine, Plus());
}

/// The sum of term(0) to term(n - 1), for all the threads of the block. A thread adds a few terms
/// in their own type before they join a Total, since double arithmetic is slow on most GPUs.
template <int threads, class Total = double, class Term>
__device__ auto row_sum(std::int64_t n, Term term) {
  using Value = decltype(term(n));
  constexpr std::int64_t stretch = std::int64_t{32} * threads;
  Total total{};
  for (std::int64_t first = 0; first < n; first += stretch) {
    Value partial{};
    for (const std::int64_t i : thread_columns(n - first < stretch ? n - first : stretch)) {
      partial = partial + term(first + i);
    }
    total = total + static_cast<Total>(partial);
  }
  return block_sum<threads>(static_cast<Value>(total));
}

}  // namespace lockstep::detail::cuda
