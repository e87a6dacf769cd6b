// Copies of a product's operands, in the order in which a tile reads them.
#pragma once

#include <algorithm>
#include <type_traits>

#include <lockstep/array/cpu/product.h>
#include <lockstep/array/cpu/vector.h>

namespace lockstep::detail::cpu {

/// Eight rows of four floats, `pitch` apart, become four rows of eight in a strip `step` wide.
template <std::int64_t step>
void transpose_into_strip(const float* from, std::int64_t pitch, float* to) {
  using Four [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = float;
  using Eight = Vector<float, 8>;
  const auto row = [=](int i) -> Four { return *reinterpret_cast<const Four*>(from + i * pitch); };
  const Eight r0 = __builtin_shufflevector(row(0), row(4), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight r1 = __builtin_shufflevector(row(1), row(5), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight r2 = __builtin_shufflevector(row(2), row(6), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight r3 = __builtin_shufflevector(row(3), row(7), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight low01 = __builtin_shufflevector(r0, r1, 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight low23 = __builtin_shufflevector(r2, r3, 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight high01 = __builtin_shufflevector(r0, r1, 2, 10, 3, 11, 6, 14, 7, 15);
  const Eight high23 = __builtin_shufflevector(r2, r3, 2, 10, 3, 11, 6, 14, 7, 15);
  vector_at<8>(to).lanes = __builtin_shufflevector(low01, low23, 0, 1, 8, 9, 4, 5, 12, 13);
  vector_at<8>(to + step).lanes = __builtin_shufflevector(low01, low23, 2, 3, 10, 11, 6, 7, 14, 15);
  vector_at<8>(to + 2 * step).lanes =
      __builtin_shufflevector(high01, high23, 0, 1, 8, 9, 4, 5, 12, 13);
  vector_at<8>(to + 3 * step).lanes =
      __builtin_shufflevector(high01, high23, 2, 3, 10, 11, 6, 7, 14, 15);
}

/// Rows `first` to `depth` of one strip, of which `width` columns exist. The rest are zeros.
template <std::int64_t step, class T>
void pack_edge(Matrix<T> b, std::int64_t first, std::int64_t depth, std::int64_t width, T* strip) {
  if (width < step) std::fill(strip + first * step, strip + depth * step, T{0});
  if (b.column_stride == 1) {
    for (std::int64_t row = first; row < depth; ++row) {
      std::copy_n(b.at(row, 0), width, strip + row * step);
    }
    return;
  }
  for (std::int64_t column = 0; first < depth && column < width; ++column) {
    for (std::int64_t row = first; row < depth; ++row) {
      strip[row * step + column] = *b.at(row, column);
    }
  }
}

/// [depth, width] of b, as contiguous strips of two vectors, `step` elements, one after another.
template <std::int64_t step, class T>
void pack_strips(Matrix<T> b, std::int64_t depth, std::int64_t width, T* strips) {
  const std::int64_t whole = width / step * step;
  std::int64_t packed_rows = 0;
  if (b.column_stride == 1) {
    for (; packed_rows + 4 <= depth; packed_rows += 4) {
      for (std::int64_t column = 0; column < whole; column += step) {
        for (std::int64_t row = packed_rows; row < packed_rows + 4; ++row) {
          copy_vectors<step, step / 2>(b.first + row * b.row_stride + column,
                                       strips + column * depth + row * step);
        }
      }
    }
  } else if constexpr (std::is_same_v<T, float>) {
    packed_rows = depth / 4 * 4;
    for (std::int64_t column = 0; column < whole; column += 8) {
      T* out = strips + column / step * step * depth + column % step;
      for (std::int64_t row = 0; row < packed_rows; row += 4) {
        transpose_into_strip<step>(b.at(0, column) + row, b.column_stride, out + row * step);
      }
    }
  }
  for (std::int64_t column = 0; column < width; column += step) {
    pack_edge<step>(b.from(0, column), column < whole ? packed_rows : 0, depth,
                    std::min(step, width - column), strips + column * depth);
  }
}

/// Asks for the cache lines of a matrix a few at a time, so that they arrive during other work.
class Prefetcher {
 public:
  /// It has asked for all of them after `turns` calls of advance().
  template <class T>
  Prefetcher(Matrix<T> matrix, std::int64_t rows, std::int64_t columns, std::int64_t turns)
      : run_(reinterpret_cast<const char*>(matrix.first)),
        pitch_((matrix.column_stride == 1 ? matrix.row_stride : matrix.column_stride) * sizeof(T)),
        run_bytes_((matrix.column_stride == 1 ? columns : rows) * sizeof(T)),
        runs_left_(matrix.column_stride == 1 ? rows : columns),
        lines_per_turn_(runs_left_ * ((run_bytes_ + line - 1) / line) / turns + 1) {}

  void advance() {
    for (std::int64_t asked = 0; runs_left_ > 0 && asked < lines_per_turn_; ++asked) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += line;
      if (offset_ < run_bytes_) continue;
      offset_ = 0;
      if (--runs_left_ > 0) run_ += pitch_;
    }
  }

 private:
  static constexpr std::int64_t line = 64;

  const char* run_ = nullptr;
  std::int64_t pitch_ = 0;
  std::int64_t run_bytes_ = 0;
  std::int64_t runs_left_ = 0;
  std::int64_t lines_per_turn_ = 0;
  std::int64_t offset_ = 0;
};

}  // namespace lockstep::detail::cpu
