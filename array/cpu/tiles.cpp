// A block of b is packed to fit the second-level cache. A band of a few rows of a, which fits the
// first, then passes over it strip by strip, with a tile of c in registers. Meanwhile the next
// block is fetched, which matters when b is a layer's weights and a has few rows.
#include <array>

#include <lockstep/array/cpu/packing.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/array/geometry.h>

namespace lockstep::detail::cpu {
namespace {

constexpr std::int64_t band_rows = 6;  // Twelve of sixteen registers then hold sums.
constexpr std::int64_t deepest_block = 256;
constexpr std::int64_t block_bytes = 128 << 10;
/// An operand that spans no more than this is read where it lies.
constexpr std::int64_t compact_bytes = 32 << 10;

/// The size of the fewest equal parts of `total` that are at most `most`, a multiple of `unit`.
std::int64_t even_part(std::int64_t total, std::int64_t most, std::int64_t unit) {
  return divide_up(divide_up(total, divide_up(total, most)), unit) * unit;
}

/// Tiles of fewer than four rows wait for their own sums, so eight rows are four and four.
constexpr std::int64_t next_band(std::int64_t rows_left) {
  if (rows_left < 4) return 1;
  return rows_left < band_rows || rows_left == 8 || rows_left == 9 ? 4 : band_rows;
}

/// Some of a times a block of b, whose strips begin `strip_step` elements apart.
template <class T>
struct Part : Product<T> {
  Part rows(std::int64_t first, std::int64_t count) const {
    return {this->part(first, 0, count, this->n), strip_step};
  }

  std::int64_t strip_step;
};

template <class T, int rows, bool a_by_rows>
void multiply_tile(const Part<T>& band, T* strip, std::int64_t column) {
  constexpr std::int64_t half = vector_width<T>;
  const std::int64_t down = a_by_rows ? band.a.row_stride : 1;
  const std::int64_t along = a_by_rows ? 1 : band.a.column_stride;
  T* c = band.c.first + column;
  for (int i = 0; i < rows; ++i) __builtin_prefetch(c + i * band.c.row_stride + 2 * half - 1, 1);

  std::array<std::array<Vector<T>, 2>, rows> sums{};
  const std::int64_t depth = band.k;
#pragma GCC unroll 4
  for (std::int64_t l = 0; l < depth; ++l) {
    const Vector<T> left = vector_at(strip + l * band.b.row_stride).lanes;
    const Vector<T> right = vector_at(strip + l * band.b.row_stride + half).lanes;
#pragma GCC unroll 6
    for (int i = 0; i < rows; ++i) {
      const T factor = band.a.first[i * down + l * along];
      sums[i][0] += factor * left;
      sums[i][1] += factor * right;
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < rows; ++i) {
    if (band.start.first != nullptr) {
      T* start = band.start.first + i * band.start.row_stride + column;
      sums[i][0] += vector_at(start).lanes;
      sums[i][1] += vector_at(start + half).lanes;
    }
    vector_at(c + i * band.c.row_stride).lanes = sums[i][0];
    vector_at(c + i * band.c.row_stride + half).lanes = sums[i][1];
  }
}

/// For a width of whole strips.
template <class T, int rows, bool a_by_rows>
[[gnu::noinline]] void multiply_strips(const Part<T>& given, Prefetcher& next_block) {
  vectorized([&] {
    const Part<T> band = given;
    for (std::int64_t strip = 0; strip < band.n / strip_width<T>; ++strip) {
      next_block.advance();
      multiply_tile<T, rows, a_by_rows>(band, band.b.first + strip * band.strip_step,
                                        strip * strip_width<T>);
    }
  });
}

template <class T, int rows>
void multiply_band(const Part<T>& band, Prefetcher& next_block) {
  constexpr std::int64_t step = strip_width<T>;
  const auto multiply =
      band.a.column_stride == 1 ? multiply_strips<T, rows, true> : multiply_strips<T, rows, false>;
  const std::int64_t whole = band.n / step * step;
  if (whole > 0) multiply(band, next_block);
  if (whole == band.n) return;

  // The last tile juts out of c.
  std::array<T, rows * step> spare;
  const Matrix<T> strip{band.b.first + whole / step * band.strip_step, band.b.row_stride};
  multiply({{band.a, strip, {spare.data(), step}, rows, step, band.k}, 0}, next_block);
  for (std::int64_t column = whole; column < band.n; ++column) {
    for (int i = 0; i < rows; ++i) {
      const T sum = spare[i * step + column - whole];
      *band.c.at(i, column) = band.start.first != nullptr ? sum + *band.start.at(i, column) : sum;
    }
  }
}

template <class T>
[[gnu::noinline]] void multiply_bands(const Part<T>& part, Prefetcher& next_block) {
  for (std::int64_t row = 0; row < part.m;) {
    const Part<T> band = part.rows(row, next_band(part.m - row));
    if (band.m == band_rows) {
      multiply_band<T, band_rows>(band, next_block);
    } else if (band.m == 4) {
      multiply_band<T, 4>(band, next_block);
    } else {
      multiply_band<T, 1>(band, next_block);
    }
    row += band.m;
  }
}

template <class T>
bool is_compact(std::int64_t runs, std::int64_t pitch) {
  return runs * pitch <= compact_bytes / std::int64_t{sizeof(T)};
}

template <class T>
void multiply_block(const Part<T>& block, Prefetcher& next_block) {
  if (block.a.column_stride == 1 || is_compact<T>(block.k, block.a.column_stride)) {
    return multiply_bands(block, next_block);
  }
  // Columns that lie far apart evict one another, so a few bands at a time are copied together.
  constexpr std::int64_t most_rows = 4 * band_rows;
  alignas(64) std::array<T, most_rows * deepest_block> columns;
  for (std::int64_t row = 0; row < block.m; row += most_rows) {
    Part<T> part = block.rows(row, std::min(most_rows, block.m - row));
    // The last copy reaches back, so that all are equally long.
    const std::int64_t back = std::min(row, most_rows - part.m);
    vectorized([from = block.a.from(row - back, 0), to = columns.data(), m = block.m, k = block.k] {
      for (std::int64_t l = 0; l < k; ++l) {
        if (m >= most_rows) {
          copy_vectors<most_rows>(from.at(0, l), to + l * most_rows);
        } else {
          std::copy_n(from.at(0, l), m, to + l * most_rows);
        }
      }
    });
    part.a = {columns.data() + back, 1, most_rows};
    multiply_bands(part, next_block);
  }
}

}  // namespace

template <class T>
void multiply_in_tiles(const Product<T>& p) {
  constexpr std::int64_t step = strip_width<T>;
  constexpr std::int64_t capacity = block_bytes / sizeof(T);
  const std::int64_t depth = even_part(p.k, deepest_block, 4);
  const std::int64_t width = even_part(p.n, capacity / depth / step * step, step);
  alignas(64) std::array<T, capacity> strips;

  for (std::int64_t column = 0; column < p.n; column += width) {
    for (std::int64_t front = 0; front < p.k; front += depth) {
      Part<T> block{p.part(0, column, p.m, std::min(width, p.n - column)), step};
      block.a = block.a.from(0, front);
      block.b = block.b.from(front, 0);
      block.k = std::min(depth, p.k - front);
      if (front > 0) block.start = block.c;
      if (p.b.column_stride != 1 || block.n % step != 0 ||
          !is_compact<T>(block.k, p.b.row_stride)) {
        vectorized([b = block.b, k = block.k, n = block.n, to = strips.data()] {
          pack_strips(b, k, n, to);
        });
        block.b = {strips.data(), step};
        block.strip_step = step * block.k;
      }

      const std::int64_t next_front = front + depth < p.k ? front + depth : 0;
      const std::int64_t next_column = next_front > 0 ? column : column + width;
      const std::int64_t tiles = divide_up(p.m, band_rows) * divide_up(block.n, step);
      Prefetcher next_block =
          next_column < p.n
              ? Prefetcher(p.b.from(next_front, next_column), std::min(depth, p.k - next_front),
                           std::min(width, p.n - next_column), tiles)
              : Prefetcher(Matrix<T>{p.ahead.data(), 0}, p.ahead.empty() ? 0 : 1,
                           std::ssize(p.ahead), tiles);
      multiply_block(block, next_block);
    }
  }
}

template void multiply_in_tiles(const Product<float>&);
template void multiply_in_tiles(const Product<double>&);

}  // namespace lockstep::detail::cpu
