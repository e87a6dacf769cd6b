// A sparse matrix times an array along one dimension, in compressed sparse row (CSR) form.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/transpose.h>

namespace lockstep::detail::cpu {
namespace {

/// The terms of one row of the matrix, for results that lie side by side.
template <class T>
void sum_weighted_rows(const T* source, const std::int64_t* columns, const T* weights,
                       std::int64_t terms, std::int64_t width, T* sums) {
  if (terms == 0) return static_cast<void>(std::fill_n(sums, width, T{0}));
  const auto row = [=](std::int64_t term) { return source + columns[term] * width; };
  if (terms == 1 && weights[0] == 1 && width >= 256)
    return static_cast<void>(std::copy_n(row(0), width, sums));
  // Two terms at a time halve the passes over the sums.
  const auto add_from = [=](std::int64_t term, auto so_far) {
    const T* a = row(term);
    if (term + 1 == terms) {
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) sums[i] = so_far(i) + a[i] * weights[term];
      return;
    }
    const T* b = row(term + 1);
#pragma omp simd
    for (std::int64_t i = 0; i < width; ++i)
      sums[i] = so_far(i) + a[i] * weights[term] + b[i] * weights[term + 1];
  };
  add_from(0, [](std::int64_t /*i*/) { return T{-0.0}; });  // It is the identity even for -0.
  for (std::int64_t term = 2; term < terms; term += 2)
    add_from(term, [=](std::int64_t i) { return sums[i]; });
}

/// The matrix, as CSR.
template <class T>
struct SparseRows {
  const std::int64_t* starts;
  const std::int64_t* columns;
  const T* weights;
  std::int64_t height;
};

/// For [vectors, length]. A few vectors go together, to share the loads of the matrix.
template <class T>
void multiply_vectors(SparseRows<T> matrix, const Array& input, const Output& output) {
  constexpr std::int64_t together = 4;
  for_each_item(divide_up(output.size(0), together), together * matrix.height,
                [=, from = input.data<T>(), length = input.size(1), to = output.data<T>(),
                 last = output.size(0) - 1](std::int64_t item) {
                  std::array<const T*, together> sources;
                  std::array<T*, together> targets;
#pragma GCC unroll 4
                  for (std::int64_t i = 0; i < together; ++i) {
                    const std::int64_t vector = std::min(item * together + i, last);
                    sources[i] = from + vector * length;
                    targets[i] = to + vector * matrix.height;
                  }
                  for (std::int64_t row = 0, term = 0; row < matrix.height; ++row) {
                    const std::int64_t end = matrix.starts[row + 1];
                    std::array<T, together> sums;
                    sums.fill(term < end ? T{-0.0} : T{0});
                    for (; term < end; ++term) {
#pragma GCC unroll 4
                      for (std::int64_t i = 0; i < together; ++i)
                        sums[i] += sources[i][matrix.columns[term]] * matrix.weights[term];
                    }
#pragma GCC unroll 4
                    for (std::int64_t i = 0; i < together; ++i) targets[i][row] = sums[i];
                  }
                });
}

/// Short vectors are transposed in blocks of this many, so that each takes one SIMD lane.
constexpr std::int64_t block_lanes = 16;
/// The most elements of a vector and its result for which such a block stays in the cache.
constexpr std::int64_t longest_in_block = 2048;

template <class T>
void multiply_block(SparseRows<T> matrix, const T* block, T* results) {
  for (std::int64_t row = 0, term = 0; row < matrix.height; ++row) {
    const std::int64_t end = matrix.starts[row + 1];
    std::array<T, block_lanes> sums;
    sums.fill(term < end ? T{-0.0} : T{0});
    for (; term < end; ++term) {
      const T* values = block + matrix.columns[term] * block_lanes;
#pragma omp simd
      for (std::int64_t i = 0; i < block_lanes; ++i) sums[i] += values[i] * matrix.weights[term];
    }
#pragma omp simd
    for (std::int64_t i = 0; i < block_lanes; ++i) results[row * block_lanes + i] = sums[i];
  }
}

/// For [vectors, length], where there are many and they are short.
template <class T>
void multiply_vectors_in_blocks(SparseRows<T> matrix, const Array& input, const Output& output) {
  const std::int64_t count = input.size(0);
  const std::int64_t length = input.size(1);
  const T* from = input.data<T>();
  T* to = output.data<T>();
  const auto multiply = [=](std::int64_t begin, std::int64_t end) {
    std::vector<T> scratch((length + matrix.height) * block_lanes);
    T* block = scratch.data();
    T* results = block + length * block_lanes;
    for (std::int64_t first = begin; first < end; first += block_lanes) {
      const std::int64_t lanes = std::min(block_lanes, end - first);
      transpose(from + first * length, length, block, block_lanes, lanes, length);
      vectorized([=] { multiply_block(matrix, block, results); });
      transpose(results, block_lanes, to + first * matrix.height, matrix.height, matrix.height,
                lanes);
    }
  };
  parallel_for(count, block_lanes * std::max<std::int64_t>(grain_for(matrix.height) / 4, 1),
               multiply);
}

template <class T>
void multiply_sparse(const Array& rows, const Array& columns, const Array& weights,
                     const Array& input, const Output& output) {
  const std::int64_t height = output.size(1);
  const std::int64_t width = output.size(2);
  std::vector<std::int64_t> starts(height + 1);
  for (const std::int64_t row : std::span(rows.data<std::int64_t>(), rows.numel()))
    ++starts[row + 1];
  const std::span places(columns.data<std::int64_t>(), columns.numel());
  const bool reverses = std::ranges::count(starts, 1) == height &&
                        std::ranges::adjacent_find(places, [](auto place, auto next) {
                          return next != place - 1;
                        }) == places.end();
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const SparseRows<T> matrix{starts.data(), places.data(), weights.data<T>(), height};
  if (width == 1 && !reverses) {
    if (input.size(0) >= block_lanes && input.size(1) + height <= longest_in_block)
      return multiply_vectors_in_blocks(matrix, input, output);
    return multiply_vectors(matrix, input, output);
  }
  for_each_item(output.size(0), height * width,
                [=, from = input.data<T>(), length = input.size(1),
                 to = output.data<T>()](std::int64_t item) {
                  const T* source = from + item * length * width;
                  T* sums = to + item * height * width;
                  if (width == 1) {
                    const T* last = source + matrix.columns[0];
#pragma omp simd
                    for (std::int64_t row = 0; row < height; ++row)
                      sums[row] = last[-row] * matrix.weights[row];
                    return;
                  }
                  for (std::int64_t row = 0; row < height; ++row) {
                    const std::int64_t first = matrix.starts[row];
                    sum_weighted_rows(source, matrix.columns + first, matrix.weights + first,
                                      matrix.starts[row + 1] - first, width, sums + row * width);
                  }
                });
}

}  // namespace

void offer_sparse_product(OpKernels& kernels) {
  kernels.sparse_product.offer([](const char* op, std::int64_t height, const Array& rows,
                                  const Array& columns, const Array& weights,
                                  const Array& input) -> std::optional<Array> {
    Output output(empty_beside(input, input.shape().with(1, height)));
    launch(op, input.dtype() == Dtype::float32 ? multiply_sparse<float> : multiply_sparse<double>,
           rows, columns, weights, input.contiguous(), output);
    return output;
  });
}

}  // namespace lockstep::detail::cpu
