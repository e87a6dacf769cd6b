// Deterministic reductions, with no atomics: of one row by one block, and of whole arrays.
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

/// Combines one value from each thread of the block, in a fixed order, and returns the result to
/// every thread.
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

struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return functor::Maximum::of(a, b);
  }
};

/// The sums of some factor f, and of f times a deviation.
template <class T>
struct TwoSums {
  __device__ TwoSums operator+(const TwoSums& other) const {
    return {plain + other.plain, weighted + other.weighted};
  }
  template <class Other>
  __device__ explicit operator TwoSums<Other>() const {
    return {static_cast<Other>(plain), static_cast<Other>(weighted)};
  }

  T plain;
  T weighted;
};

template <int threads, class Value>
__device__ Value block_sum(Value mine) {
  return across_block<threads>(mine, Plus());
}

/// The sum of term(0) to term(n - 1), for all the threads of the block. A thread adds a few terms
/// in their own type before adding them to a Total, since double arithmetic is slow on most GPUs.
template <int threads, class Total = double, class Term>
__device__ auto row_sum(std::int64_t n, Term term) {
  using Value = decltype(term(n));
  constexpr std::int64_t chunk = std::int64_t{32} * threads;
  Total total{};
  for (std::int64_t first = 0; first < n; first += chunk) {
    Value partial{};
    for (const std::int64_t i : thread_columns(n - first < chunk ? n - first : chunk)) {
      partial = partial + term(first + i);
    }
    total = total + static_cast<Total>(partial);
  }
  return block_sum<threads>(static_cast<Value>(total));
}

// Reductions of [outer, length, inner] to [outer, inner], in an order fixed by those sizes alone.
//
// What is computed is up to a Fold, which has:
//
//   Value                      a type with no constructor, whose Value{} is neutral
//   Combine                    a function object that makes one Value of two, in either order
//   term(element, row, column) the Value of one element, given its number and its last two indices
//   finish(output, value)      stores a result

struct Extents {
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;
};

/// The part of a Fold that stores two sums for each column. Either pointer may be null.
template <class T>
struct ColumnSums {
  using Value = TwoSums<double>;
  using Combine = Plus;

  __device__ void finish(std::int64_t column, Value sums) const {
    if (plain != nullptr) plain[column] = static_cast<T>(sums.plain);
    if (weighted != nullptr) weighted[column] = static_cast<T>(sums.weighted);
  }

  T* plain;
  T* weighted;
};

/// Each thread takes every `parts`-th row of one column, so that neighbouring threads read
/// neighbouring elements whatever `inner` is. `partial` is [outer, parts, inner].
template <class Fold>
__global__ void fold_parts(std::int64_t count, Fold fold, Extents extents, std::int64_t parts,
                           typename Fold::Value* partial) {
  const typename Fold::Combine combine;
  for (const std::int64_t item : thread_items(count)) {
    const std::int64_t column = item % extents.inner;
    const std::int64_t part = item / extents.inner % parts;
    const std::int64_t top = item / extents.inner / parts * extents.length;
    typename Fold::Value value{};
    for (const std::int64_t row : StridedRange{part, extents.length, parts}) {
      value = combine(value, fold.term((top + row) * extents.inner + column, row, column));
    }
    if (parts == 1) {
      fold.finish(item, value);
    } else {
      partial[item] = value;
    }
  }
}

/// The second pass: a block combines the partial values of one result.
template <int threads, class Fold>
__global__ void join_parts(Fold fold, Extents extents, std::int64_t parts,
                           const typename Fold::Value* partial) {
  const typename Fold::Combine combine;
  for (const std::int64_t output : block_rows(extents.outer * extents.inner)) {
    const std::int64_t top = output / extents.inner * parts;
    const std::int64_t column = output % extents.inner;
    typename Fold::Value value{};
    for (const std::int64_t part : thread_columns(parts)) {
      value = combine(value, partial[(top + part) * extents.inner + column]);
    }
    value = across_block<threads>(value, combine);
    if (threadIdx.x == 0) fold.finish(output, value);
  }
}

/// Enough parts to fill a GPU and to give a warp adjacent elements, if each is worth a thread.
inline std::int64_t parts_for(const Extents& extents) {
  constexpr std::int64_t enough_threads = 1 << 17;
  constexpr std::int64_t shortest_part = 16;
  const std::int64_t wanted = std::max(divide_up(enough_threads, extents.outer * extents.inner),
                                       warp_threads / extents.inner);
  return std::clamp<std::int64_t>(extents.length / shortest_part, 1, wanted);
}

template <class Fold>
void run_reduction(Queue& queue, const Extents& extents, const Fold& fold) {
  using Value = typename Fold::Value;
  const std::int64_t outputs = extents.outer * extents.inner;
  if (outputs == 0) return;
  const std::int64_t parts = parts_for(extents);
  const auto partial = parts > 1 ? queue.scratch<Value>(outputs * parts) : nullptr;
  launch_items(queue, fold_parts<Fold>, outputs * parts, fold, extents, parts, partial.get());
  if (parts == 1) return;
  for_row_threads(parts, [&]<int threads>() {
    launch_blocks(queue, outputs, threads, join_parts<threads, Fold>, fold, extents, parts,
                  partial.get());
  });
}

}  // namespace lockstep::detail::cuda
