// The factors are a few rows each, which GEMM is slow at. These loops make one pass over the
// matrix, a row at a time, and their sums do not depend on the number of threads.

#include <algorithm>
#include <cmath>
#include <span>

#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/base/hash.h>
#include <lockstep/reducer/exchange/low_rank.h>

namespace lockstep::detail {
namespace {

using Floats = std::span<float>;

class FloatRows {
 public:
  explicit FloatRows(const Array& matrix)
      : count(matrix.size(0)), length_(matrix.size(1)), first_(matrix.data<float>()) {}

  Floats operator[](std::int64_t row) const {
    return {first_ + (row * length_), static_cast<std::size_t>(length_)};
  }

  std::int64_t count;

 private:
  std::int64_t length_;
  float* first_;
};

/// In double, it neither overflows nor underflows.
template <class Real>
Real dot_product(Floats a, Floats b) {
  return cpu::fold_in_lanes(std::ssize(a), Real{0}, std::plus<>(),
                            [=](std::int64_t i) { return Real{a[i]} * b[i]; });
}

double length_of(Floats values) { return std::sqrt(dot_product<double>(values, values)); }

void multiply_row(Floats values, double factor) {
  for (float& value : values) value = static_cast<float>(value * factor);
}

/// sum = start + factor * term. `start` may be `sum`.
void add_multiple(Floats sum, Floats start, float factor, Floats term) {
#pragma omp simd
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] = start[i] + (factor * term[i]);
}

/// Gram-Schmidt. A row that adds no direction becomes zeros, and NaN and infinity spread.
void orthonormalise(FloatRows rows) {
  constexpr double least_remainder = 1e-6;
  for (std::int64_t k = 0; k < rows.count; ++k) {
    const double before = length_of(rows[k]);
    // The second pass removes what rounding left of the first.
    for (int pass = 0; pass < 2; ++pass) {
      for (std::int64_t earlier = 0; earlier < k; ++earlier) {
        const auto along = static_cast<float>(dot_product<double>(rows[k], rows[earlier]));
        add_multiple(rows[k], rows[k], -along, rows[earlier]);
      }
    }
    const double after = length_of(rows[k]);
    multiply_row(rows[k], after <= least_remainder * before ? 0 : 1 / after);
  }
}

/// The same on every rank, and no generator of the program's moves.
void draw_direction(Floats row, std::uint64_t seed) {
  for (std::size_t i = 0; i < row.size(); ++i) {
    row[i] = static_cast<float>(static_cast<std::int32_t>(digest_with(digest_with(seed, i), 0)));
  }
  multiply_row(row, 1 / length_of(row));
}

}  // namespace

LowRank::LowRank(const Shape& matrix, std::int64_t rank, std::uint64_t basis_seed)
    : error(Array::zeros(matrix)), basis(Array::empty({rank, matrix[1]})), seed(basis_seed) {
  for (std::int64_t k = 0; k < rank; ++k) draw_direction(FloatRows(basis)[k], digest_with(seed, k));
}

void LowRank::find_left(const Array& matrix, float share, const Array& left) const {
  cpu::vectorized([m = FloatRows(matrix), e = FloatRows(error), b = FloatRows(basis),
                   l = FloatRows(left), share] {
    for (std::int64_t i = 0; i < m.count; ++i) {
      add_multiple(m[i], e[i], share, m[i]);
      for (std::int64_t k = 0; k < l.count; ++k) l[k][i] = dot_product<float>(m[i], b[k]);
    }
  });
}

void LowRank::find_right(const Array& matrix, const Array& left, const Array& right) {
  right.fill_(0);
  cpu::vectorized([m = FloatRows(matrix), l = FloatRows(left), r = FloatRows(right)] {
    orthonormalise(l);
    for (std::int64_t i = 0; i < m.count; ++i) {
      for (std::int64_t k = 0; k < l.count; ++k) add_multiple(r[k], r[k], l[k][i], m[i]);
    }
  });
}

void LowRank::learn(const Array& matrix, const Array& left, const Array& own_right,
                    const Array& right) const {
  cpu::vectorized(
      [m = FloatRows(matrix), e = FloatRows(error), l = FloatRows(left), r = FloatRows(own_right)] {
        for (std::int64_t i = 0; i < m.count; ++i) {
          for (std::int64_t k = 0; k < l.count; ++k) {
            add_multiple(e[i], k == 0 ? m[i] : e[i], -l[k][i], r[k]);
          }
        }
      });
  basis.copy_(right);
  const FloatRows rows(basis);
  for (std::int64_t k = 0; k < rows.count; ++k) {
    // Power iteration never leaves zero, and gradients may be zero for a while.
    const double length = length_of(rows[k]);
    length > 0 ? multiply_row(rows[k], 1 / length) : draw_direction(rows[k], digest_with(seed, k));
  }
}

void LowRank::expand(const Array& left, const Array& right, const Array& matrix) {
  cpu::vectorized([m = FloatRows(matrix), l = FloatRows(left), r = FloatRows(right)] {
    for (std::int64_t i = 0; i < m.count; ++i) {
      std::ranges::fill(m[i], 0.0F);
      for (std::int64_t k = 0; k < l.count; ++k) add_multiple(m[i], m[i], l[k][i], r[k]);
    }
  });
}

}  // namespace lockstep::detail
