// Reductions along a row that vectorise without letting the compiler reorder a sum.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>

namespace lockstep::detail::cpu {

/// Combines `neutral` and term(0) to term(count - 1), in an order fixed by `count` alone.
template <class T, class Combine, class Term>
T fold_in_lanes(std::int64_t count, T neutral, Combine combine, Term term) {
  constexpr std::int64_t width = 16;
  std::array<T, width> lanes;
  lanes.fill(neutral);
  std::int64_t index = 0;
  for (; index + width <= count; index += width) {
#pragma omp simd
    for (std::int64_t lane = 0; lane < width; ++lane) {
      lanes[lane] = combine(lanes[lane], term(index + lane));
    }
  }
#pragma GCC unroll 4
  for (std::int64_t half = width / 2; half > 0; half /= 2) {
#pragma omp simd
    for (std::int64_t lane = 0; lane < half; ++lane) {
      lanes[lane] = combine(lanes[lane], lanes[lane + half]);
    }
  }
  for (; index < count; ++index) {
    lanes[0] = combine(lanes[0], term(index));
    // Keeps the tail scalar. Vectors of some widths would lose the FMA, and change the bits.
    asm volatile("");
  }
  return lanes[0];
}

/// The type of a long sum of T. Short chunks are summed in T, for speed, and their sums in this.
template <class T>
using Total = std::conditional_t<std::is_floating_point_v<T>, double, T>;

template <class T, class Term>
Total<T> sum_in_lanes(std::int64_t count, Term term) {
  constexpr std::int64_t chunk = 512;
  Total<T> total = 0;
  for (std::int64_t first = 0; first < count; first += chunk) {
    total += fold_in_lanes(std::min(chunk, count - first), T{0}, std::plus<T>(),
                           [&](std::int64_t index) { return term(first + index); });
  }
  return total;
}

/// Adds the short sums in `partial` to their totals, and sets them to zero.
template <class T>
void move_to_totals(T* partial, Total<T>* totals, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    totals[i] += partial[i];
    partial[i] = 0;
  }
}

/// Columns in one call of sum_columns().
constexpr std::int64_t column_block = 256;

/// For each of `width` columns, the sum of term(row, column) over `rows`.
template <class T, class Term>
std::array<Total<T>, column_block> sum_columns(std::int64_t rows, std::int64_t width, Term term) {
  constexpr std::int64_t chunk = 32;
  std::array<Total<T>, column_block> totals{};
  std::array<T, column_block> partial;
  for (std::int64_t first = 0; first < rows; first += chunk) {
    std::fill_n(partial.begin(), width, T{0});
    for (std::int64_t row = first; row < std::min(first + chunk, rows); ++row) {
      for (std::int64_t column = 0; column < width; ++column) partial[column] += term(row, column);
    }
    for (std::int64_t column = 0; column < width; ++column) totals[column] += partial[column];
  }
  return totals;
}

}  // namespace lockstep::detail::cpu
