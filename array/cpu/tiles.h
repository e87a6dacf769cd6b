// The register-tiled micro-kernel under GEMM and convolution, and the packing of its operand b.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/prefetcher.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/array/cpu/vectorized.h>

namespace lockstep::detail::cpu {

/// The widest tile without AVX-512. Each of its six rows has that many vectors, which between them
/// take three quarters of the registers.
#if defined(__aarch64__)
inline constexpr std::size_t usual_vector_bytes = 16;
inline constexpr int usual_vectors_across = 4;
#else
inline constexpr std::size_t usual_vector_bytes = 32;
inline constexpr int usual_vectors_across = 2;
#endif

/// The elements in a vector of the micro-kernel.
template <class T>
std::int64_t tile_lanes() {
  return (widest_vectors() == Vectors::avx512 ? 64 : usual_vector_bytes) / sizeof(T);
}

/// The columns in a strip of b, which is as wide as the widest tile.
template <class T>
std::int64_t strip_width() {
  return (widest_vectors() == Vectors::avx512 ? 4 : usual_vectors_across) * tile_lanes<T>();
}

/// The terms that the micro-kernel should add in one accumulator.
constexpr std::int64_t deepest_block = 256;

/// The columns of a block of b that has `depth` rows and stays in the L2 cache.
template <class T>
std::int64_t block_width(std::int64_t depth) {
  return std::max<std::int64_t>(1024 / depth, 1) * strip_width<T>();
}

/// A matrix, cut into strips of columns. A row of the last strip may be read up to a whole vector.
template <class T>
struct Strips {
  /// A matrix with contiguous rows, where it lies.
  static Strips in_place(Matrix<T> matrix) {
    return {matrix.first, matrix.row_stride, strip_width<T>()};
  }
  /// Contiguous strips, one after another in `memory`, which has room for packed_size() elements.
  static Strips packed(T* memory, std::int64_t rows, std::int64_t columns) {
    const std::int64_t pitch = std::min(strip_width<T>(), in_whole_vectors(columns));
    return {memory, pitch, rows * pitch};
  }
  static std::int64_t packed_size(std::int64_t rows, std::int64_t columns) {
    return packed(nullptr, rows, columns).strip_stride * divide_up(columns, strip_width<T>());
  }
  static std::int64_t in_whole_vectors(std::int64_t columns) {
    return divide_up(columns, tile_lanes<T>()) * tile_lanes<T>();
  }

  /// `column` is the first of a strip.
  Strips from(std::int64_t row, std::int64_t column) const {
    return {first + row * row_stride + column / strip_width<T>() * strip_stride, row_stride,
            strip_stride};
  }

  T* first;
  std::int64_t row_stride;
  std::int64_t strip_stride;
};

/// Copies [rows, columns] of a matrix into packed strips.
template <class T>
void pack_strips(Matrix<T> from, std::int64_t rows, std::int64_t columns, Strips<T> to);

inline constexpr std::array<std::int64_t, 1> one_segment{0};

/// A batch-reduce GEMM: c = start + the sum, over the segments, of [m, k] times [k, n]. Each
/// segment has the next k rows of b, and its part of a lies at that offset. So a convolution can
/// read its patches where they lie in the image.
template <class T>
struct BlockProduct {
  Matrix<T> a;  ///< With any strides.
  Strips<T> b;
  Matrix<T> c;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  Matrix<T> start{nullptr, 0, 0};  ///< As in Product.
  std::span<const std::int64_t> segments = one_segment;
};

/// Each element adds its terms in order to one accumulator, and then adds its start. `ahead` is
/// memory that the caller will need next.
template <class T>
void multiply_block(const BlockProduct<T>&, Prefetcher ahead = {});

}  // namespace lockstep::detail::cpu
