#include <algorithm>
#include <array>
#include <utility>

#include <lockstep/array/cpu/transpose.h>
#include <lockstep/array/cpu/vectorized.h>

namespace lockstep::detail::cpu {
namespace {

/// Eight rows of four floats become four rows of eight.
void transpose_in_registers(const float* from, std::int64_t from_pitch, float* to,
                            std::int64_t to_pitch) {
  using Eight = Vector<float, 8>;
  const auto row = [=](int i) -> Vector<float, 4> {
    return vector_at<4>(from + i * from_pitch).lanes;
  };
  const Eight r0 = __builtin_shufflevector(row(0), row(4), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight r1 = __builtin_shufflevector(row(1), row(5), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight r2 = __builtin_shufflevector(row(2), row(6), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight r3 = __builtin_shufflevector(row(3), row(7), 0, 1, 2, 3, 4, 5, 6, 7);
  const Eight low01 = __builtin_shufflevector(r0, r1, 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight low23 = __builtin_shufflevector(r2, r3, 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight high01 = __builtin_shufflevector(r0, r1, 2, 10, 3, 11, 6, 14, 7, 15);
  const Eight high23 = __builtin_shufflevector(r2, r3, 2, 10, 3, 11, 6, 14, 7, 15);
  const auto out = [=](int j) -> auto& { return vector_at<8>(to + j * to_pitch); };
  out(0).lanes = __builtin_shufflevector(low01, low23, 0, 1, 8, 9, 4, 5, 12, 13);
  out(1).lanes = __builtin_shufflevector(low01, low23, 2, 3, 10, 11, 6, 7, 14, 15);
  out(2).lanes = __builtin_shufflevector(high01, high23, 0, 1, 8, 9, 4, 5, 12, 13);
  out(3).lanes = __builtin_shufflevector(high01, high23, 2, 3, 10, 11, 6, 7, 14, 15);
}

/// Four rows of two doubles become two rows of four.
void transpose_in_registers(const double* from, std::int64_t from_pitch, double* to,
                            std::int64_t to_pitch) {
  const auto row = [=](int i) -> Vector<double, 2> {
    return vector_at<2>(from + i * from_pitch).lanes;
  };
  const Vector<double, 4> r0 = __builtin_shufflevector(row(0), row(2), 0, 1, 2, 3);
  const Vector<double, 4> r1 = __builtin_shufflevector(row(1), row(3), 0, 1, 2, 3);
  vector_at<4>(to).lanes = __builtin_shufflevector(r0, r1, 0, 4, 2, 6);
  vector_at<4>(to + to_pitch).lanes = __builtin_shufflevector(r0, r1, 1, 5, 3, 7);
}

/// A square of whole cache lines. A perfect shuffle of its rows, repeated once for each bit of
/// their number, transposes it.
template <class T, std::size_t... lane>
void transpose_lines(const T* from, std::int64_t from_pitch, T* to, std::int64_t to_pitch,
                     std::index_sequence<lane...> /*lanes*/) {
  constexpr int side = sizeof...(lane);
  std::array<Vector<T, side>, side> rows{vector_at<side>(from + lane * from_pitch).lanes...};
#pragma GCC unroll 4
  for (int bit = 1; bit < side; bit *= 2) {
    const auto before = rows;
#pragma GCC unroll 8
    for (int i = 0; i < side; i += 2) {
      const Vector<T, side>& a = before[i / 2];
      const Vector<T, side>& b = before[(i + side) / 2];
      rows[i] = __builtin_shufflevector(a, b, (lane / 2 + lane % 2 * side)...);
      rows[i + 1] = __builtin_shufflevector(a, b, ((lane + side) / 2 + lane % 2 * side)...);
    }
  }
  ((vector_at<side>(to + lane * to_pitch).lanes = rows[lane]), ...);
}

}  // namespace

template <class T>
void transpose(const T* from, std::int64_t from_pitch, T* to, std::int64_t to_pitch,
               std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t height = 32 / sizeof(T);
  constexpr std::int64_t width = 16 / sizeof(T);
  if (rows < height || columns < width) {
    for (std::int64_t i = 0; i < rows; ++i) {
      for (std::int64_t j = 0; j < columns; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
    }
    return;
  }
  constexpr std::int64_t side = 64 / sizeof(T);
  if (widest_vectors() == Vectors::avx512 && rows >= side && columns >= side) {
    return run_with_avx512([=] {
      for (std::int64_t top = 0; top < rows; top += side) {
        for (std::int64_t left = 0; left < columns; left += side) {
          const std::int64_t i = std::min(top, rows - side);
          const std::int64_t j = std::min(left, columns - side);
          transpose_lines(from + i * from_pitch + j, from_pitch, to + j * to_pitch + i, to_pitch,
                          std::make_index_sequence<side>());
        }
      }
    });
  }
  narrowly_vectorized([=] {
    // Two blocks, one above the other, fill whole cache lines of the result. A block at an edge
    // overlaps the one before it.
    for (std::int64_t top = 0; top < rows; top += 2 * height) {
      const std::int64_t upper = std::min(top, rows - height);
      const std::int64_t lower = std::min(top + height, rows - height);
      for (std::int64_t left = 0; left < columns; left += width) {
        const T* source = from + std::min(left, columns - width);
        T* target = to + std::min(left, columns - width) * to_pitch;
        transpose_in_registers(source + upper * from_pitch, from_pitch, target + upper, to_pitch);
        if (lower == upper) continue;
        transpose_in_registers(source + lower * from_pitch, from_pitch, target + lower, to_pitch);
      }
    }
  });
}

template void transpose(const float*, std::int64_t, float*, std::int64_t, std::int64_t,
                        std::int64_t);
template void transpose(const double*, std::int64_t, double*, std::int64_t, std::int64_t,
                        std::int64_t);

}  // namespace lockstep::detail::cpu
