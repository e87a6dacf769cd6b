// Both of the CPU's matrix products against three plain loops, whichever this processor prefers.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <lockstep/array/cpu/product.h>
#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/array/threads.h>
#include <lockstep/base/scoped.h>

namespace lockstep::test {
namespace {

using detail::cpu::Matrix;
using detail::cpu::Product;

/// Small whole numbers, whose sums are exact in any order, amid NaN that must not be read.
template <class T>
struct Stored {
  Stored(std::int64_t rows, std::int64_t columns, bool transposed, std::int64_t gap)
      : pitch((transposed ? rows : columns) + gap),
        memory(gap + (transposed ? columns : rows) * pitch, std::numeric_limits<T>::quiet_NaN()),
        matrix{memory.data() + gap, transposed ? 1 : pitch, transposed ? pitch : 1} {
    std::minstd_rand random(rows * 1000 + columns);
    for (std::int64_t i = 0; i < rows; ++i) {
      for (std::int64_t j = 0; j < columns; ++j)
        *matrix.at(i, j) = static_cast<T>(random() % 15) - 7;
    }
  }

  std::int64_t pitch;
  std::vector<T> memory;
  Matrix<T> matrix;
};

enum class Start { zeros, itself, row };

template <class T>
bool same_values(const std::vector<T>& a, const std::vector<T>& b) {
  return std::ranges::equal(a, b,
                            [](T x, T y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

template <class T>
void multiply_plainly(const Product<T>& p) {
  for (std::int64_t i = 0; i < p.m; ++i) {
    for (std::int64_t j = 0; j < p.n; ++j) {
      T sum = p.start.first != nullptr ? *p.start.at(i, j) : 0;
      const T* a = p.a.at(i, 0);
      const T* b = p.b.at(0, j);
      for (std::int64_t l = 0; l < p.k; ++l)
        sum += a[l * p.a.column_stride] * b[l * p.b.row_stride];
      *p.c.at(i, j) = sum;
    }
  }
}

/// In every layout, and so that writing outside of c shows too.
template <class T>
void expect_plain_results(void (*multiply)(const Product<T>&), std::int64_t m, std::int64_t n,
                          std::int64_t k) {
  for (int layout = 0; layout < 4; ++layout) {
    const std::int64_t gap = (m + layout) % 2 * 3;
    const Stored<T> a(m, k, layout % 2 == 1, gap);
    const Stored<T> b(k, n, layout / 2 == 1, gap);
    const Stored<T> bias(1, n, false, gap);
    const auto start = static_cast<Start>((m + n + layout) % 3);
    const auto result_of = [&](auto function) {
      Stored<T> c(m, n, false, gap);
      Product<T> product{a.matrix, b.matrix, c.matrix, m, n, k};
      if (start == Start::zeros) std::ranges::fill(c.memory, std::numeric_limits<T>::quiet_NaN());
      if (start == Start::itself) product.start = c.matrix;
      if (start == Start::row) product.start = {bias.matrix.first, 0};
      function(product);
      return c.memory;
    };
    EXPECT_TRUE(same_values(result_of(multiply), result_of(multiply_plainly<T>)))
        << "[" << m << ", " << k << "] times [" << k << ", " << n << "] in layout " << layout;
  }
}

template <class T>
void expect_plain_results_at_every_edge(void (*multiply)(const Product<T>&)) {
  const detail::OnExit restore([before = num_threads()] { set_num_threads(before); });
  set_num_threads(1);
  for (std::int64_t m = 1; m <= 19; ++m) {
    for (const int n : {1, 7, 16, 17, 32, 33, 40, 63}) {
      for (const int k : {1, 4, 11}) expect_plain_results(multiply, m, n, k);
    }
  }
  expect_plain_results(multiply, 7, 300, 515);   // Several blocks of b, both ways.
  expect_plain_results(multiply, 17, 512, 70);   // Rows of b that lie 2 KiB apart.
  expect_plain_results(multiply, 75, 9, 300);    // Columns of a that are copied.
  expect_plain_results(multiply, 16, 400, 300);  // Few rows, for which b is not packed.
  expect_plain_results(multiply, 32, 200, 130);
  set_num_threads(4);
  expect_plain_results(multiply, 101, 99, 110);
}

TEST(Product, InTilesIsThePlainOne) {
  expect_plain_results_at_every_edge(detail::cpu::multiply<float>);
  expect_plain_results_at_every_edge(detail::cpu::multiply<double>);
}

TEST(Product, ByOneDnnIsThePlainOne) {
  expect_plain_results_at_every_edge(detail::cpu::multiply_with_onednn);
}

TEST(Product, OfBfloat16IsThePlainOne) {
  if (detail::cpu::widest_vectors() != detail::cpu::Vectors::avx512)
    GTEST_SKIP() << "needs AVX-512";
  for (int layout = 0; layout < 4; ++layout) {
    Stored<float> a(35, 70, layout % 2 == 1, 0);
    Stored<float> b(70, 19, layout / 2 == 1, 0);
    Stored<float> c(35, 19, false, 0);
    multiply_plainly<float>({a.matrix, b.matrix, c.matrix, 35, 19, 70});
    const auto rounded = [](const Stored<float>& x) {
      const Array values = Array::from_vector(x.memory, {std::ssize(x.memory) / x.pitch, x.pitch})
                               .to(Dtype::bfloat16);
      return x.matrix.column_stride == 1 ? values : values.transpose(0, 1);
    };
    const Array sums = Array::empty({35, 19});
    detail::cpu::multiply_bfloat16(rounded(a), rounded(b), sums);
    EXPECT_EQ(sums.to_vector<float>(), c.memory);
  }
}

TEST(Product, InTilesHasTheSameBitsForAnyThreadsLayoutAndAlignment) {
  const detail::OnExit restore([before = num_threads()] { set_num_threads(before); });
  constexpr std::int64_t m = 67;
  constexpr std::int64_t n = 83;
  constexpr std::int64_t k = 601;
  const auto result_of = [&](int threads, bool transposed, std::int64_t gap) {
    set_num_threads(threads);
    Stored<float> a(m, k, transposed, gap);
    Stored<float> b(k, n, transposed, gap);
    for (float& value : a.memory) value = std::sin(value);
    for (float& value : b.memory) value = std::cos(value);
    std::vector<float> c(m * n);
    detail::cpu::multiply<float>({a.matrix, b.matrix, {c.data(), n}, m, n, k});
    return c;
  };
  const std::vector<float> expected = result_of(1, false, 0);
  for (const int threads : {1, 2, 3, 6}) {
    EXPECT_EQ(result_of(threads, threads % 2 == 1, threads), expected) << threads << " threads";
  }
}

TEST(Product, InTilesKeepsNanAndInfinityToTheirRowAndColumn) {
  const Stored<float> a(9, 5, false, 0);
  const Stored<float> b(5, 19, false, 0);
  *a.matrix.at(8, 2) = std::numeric_limits<float>::quiet_NaN();
  *b.matrix.at(1, 18) = std::numeric_limits<float>::infinity();
  const Stored<float> found(9, 19, false, 0);
  const Stored<float> expected(9, 19, false, 0);
  detail::cpu::multiply<float>({a.matrix, b.matrix, found.matrix, 9, 19, 5});
  multiply_plainly<float>({a.matrix, b.matrix, expected.matrix, 9, 19, 5});
  EXPECT_TRUE(same_values(found.memory, expected.memory));
}

}  // namespace
}  // namespace lockstep::test
