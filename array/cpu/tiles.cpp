// Blocked GEMM with packing and a register-tiled micro-kernel, as in GotoBLAS and BLIS.
//
// A block of b is packed to fit the L2 cache. A band of a few rows of a, which fits L1, then passes
// over it strip by strip, with a tile of c in registers. Meanwhile the next block is prefetched,
// which matters when b is a layer's weights and a has few rows.
#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/array/cpu/vectorized.h>

namespace lockstep::detail::cpu {

/// An in-register transpose: eight rows of four floats, `pitch` apart, become four rows of eight in
/// a strip `step` wide.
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

/// Prefetches the cache lines of a matrix a few at a time, so that they arrive during other work.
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

namespace {

/// A tile is some rows of two vectors. Its sums take 12 of AVX2's 16 registers, or 16 of AVX-512's
/// 32: more rows of a than that would evict one another from the cache.
template <class T, int vector_bytes>
struct Tiling {
  static constexpr int lanes = vector_bytes / sizeof(T);
  static constexpr std::int64_t strip_width = std::int64_t{2} * lanes;
  static constexpr std::int64_t band_rows = vector_bytes == 64 ? 8 : 6;

  template <class Loop>
  static void vectorize(const Loop& loop) {
    if constexpr (vector_bytes == 64) {
      run_with_avx512(loop);
    } else {
      narrowly_vectorized(loop);
    }
  }
};

constexpr std::int64_t deepest_block = 256;
constexpr std::int64_t block_bytes = 128 << 10;
/// An operand that spans no more than this is read in place, without packing.
constexpr std::int64_t compact_bytes = 32 << 10;

/// The size of the fewest equal parts of `total` that are at most `most`, a multiple of `unit`.
std::int64_t even_part(std::int64_t total, std::int64_t most, std::int64_t unit) {
  return divide_up(divide_up(total, divide_up(total, most)), unit) * unit;
}

/// The height of the next band. A tile of under four rows stalls on the latency of its FMAs, so
/// eight rows are cut into four and four, not six and two.
constexpr std::int64_t next_band(std::int64_t rows_left, std::int64_t band_rows) {
  if (rows_left < 4) return 1;
  return rows_left < band_rows || (band_rows == 6 && rows_left / 2 == 4) ? 4 : band_rows;
}

/// Some rows of a times a packed block of b, whose strips begin `strip_step` elements apart.
template <class T>
struct BlockProduct : Product<T> {
  BlockProduct rows(std::int64_t first, std::int64_t count) const {
    return {this->part(first, 0, count, this->n), strip_step};
  }

  std::int64_t strip_step;
};

/// Some rows of a times `vectors` of a strip, for `c` = `start` + that.
template <int lanes, int rows, int vectors, bool a_by_rows, class T>
void multiply_tile(const BlockProduct<T>& band, T* strip, Matrix<T> start, Matrix<T> c) {
  const std::int64_t down = a_by_rows ? band.a.row_stride : 1;
  const std::int64_t along = a_by_rows ? 1 : band.a.column_stride;
  for (int i = 0; i < rows; ++i) {
    for (int j = vectors * lanes - 1; j >= 0; j -= 64 / sizeof(T)) {
      __builtin_prefetch(c.first + i * c.row_stride + j, 1);
    }
  }

  std::array<std::array<Vector<T, lanes>, vectors>, rows> sums{};
  const std::int64_t depth = band.k;
#pragma GCC unroll 4
  for (std::int64_t l = 0; l < depth; ++l) {
    std::array<Vector<T, lanes>, vectors> of_b;
#pragma GCC unroll 2
    for (int j = 0; j < vectors; ++j) {
      of_b[j] = vector_at<lanes>(strip + l * band.b.row_stride + j * lanes).lanes;
    }
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
      const T factor = band.a.first[i * down + l * along];
#pragma GCC unroll 2
      for (int j = 0; j < vectors; ++j) sums[i][j] += factor * of_b[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < vectors; ++j) {
      if (start.first != nullptr) {
        sums[i][j] += vector_at<lanes>(start.first + i * start.row_stride + j * lanes).lanes;
      }
      vector_at<lanes>(c.first + i * c.row_stride + j * lanes).lanes = sums[i][j];
    }
  }
}

/// c = start + sums for fewer than twice `lanes` elements, in ever narrower vectors.
template <int lanes, class T>
void finish_row(T* sums, T* start, T* c, std::int64_t count, std::int64_t done = 0) {
  if (count - done >= lanes) {
    Vector<T, lanes> sum = vector_at<lanes>(sums + done).lanes;
    if (start != nullptr) sum += vector_at<lanes>(start + done).lanes;
    vector_at<lanes>(c + done).lanes = sum;
    done += lanes;
  }
  if constexpr (lanes > 1) finish_row<lanes / 2>(sums, start, c, count, done);
}

/// The columns of c that are left after the whole strips. Their tile may overhang c.
template <class Tiles, int rows, bool a_by_rows, class T>
void multiply_edge(const BlockProduct<T>& edge) {
  constexpr int lanes = Tiles::lanes;
  if (edge.n == lanes) {
    return multiply_tile<lanes, rows, 1, a_by_rows>(edge, edge.b.first, edge.start, edge.c);
  }
  std::array<T, rows * Tiles::strip_width> spare;
  const Matrix<T> sums{spare.data(), Tiles::strip_width};
  if (edge.n < lanes) {
    multiply_tile<lanes, rows, 1, a_by_rows>(edge, edge.b.first, {}, sums);
  } else {
    multiply_tile<lanes, rows, 2, a_by_rows>(edge, edge.b.first, {}, sums);
  }
#pragma GCC unroll 1
  for (int i = 0; i < rows; ++i) {
    finish_row<lanes>(sums.at(i, 0), edge.start.first != nullptr ? edge.start.at(i, 0) : nullptr,
                      edge.c.at(i, 0), edge.n);
  }
}

template <class Tiles, int rows, bool a_by_rows, class T>
[[gnu::noinline]] void multiply_strips(const BlockProduct<T>& given, Prefetcher& next_block) {
  Tiles::vectorize([&] {
    const BlockProduct<T> band = given;
    T* strip = band.b.first;
    for (std::int64_t column = 0; column < band.n; column += Tiles::strip_width) {
      next_block.advance();
      BlockProduct<T> rest{band.part(0, column, rows, band.n - column), 0};
      rest.b.first = std::exchange(strip, strip + band.strip_step);
      if (rest.n < Tiles::strip_width) return multiply_edge<Tiles, rows, a_by_rows>(rest);
      multiply_tile<Tiles::lanes, rows, 2, a_by_rows>(band, rest.b.first, rest.start, rest.c);
    }
  });
}

template <class Tiles, int rows, class T>
void multiply_band(const BlockProduct<T>& band, Prefetcher& next_block) {
  if (band.a.column_stride == 1) {
    multiply_strips<Tiles, rows, true>(band, next_block);
  } else {
    multiply_strips<Tiles, rows, false>(band, next_block);
  }
}

template <class Tiles, class T>
[[gnu::noinline]] void multiply_bands(const BlockProduct<T>& part, Prefetcher& next_block) {
  for (std::int64_t row = 0; row < part.m;) {
    const BlockProduct<T> band = part.rows(row, next_band(part.m - row, Tiles::band_rows));
    if (band.m == Tiles::band_rows) {
      multiply_band<Tiles, Tiles::band_rows>(band, next_block);
    } else if (band.m == 4) {
      multiply_band<Tiles, 4>(band, next_block);
    } else {
      multiply_band<Tiles, 1>(band, next_block);
    }
    row += band.m;
  }
}

template <class T>
bool is_compact(std::int64_t runs, std::int64_t pitch) {
  return runs * pitch <= compact_bytes / std::int64_t{sizeof(T)};
}

template <class Tiles, class T>
void multiply_block(const BlockProduct<T>& block, Prefetcher& next_block) {
  if (block.a.column_stride == 1 || is_compact<T>(block.k, block.a.column_stride)) {
    return multiply_bands<Tiles>(block, next_block);
  }
  // Columns that lie far apart evict one another, so a few bands at a time are copied together.
  constexpr std::int64_t most_rows = 4 * Tiles::band_rows;
  alignas(64) std::array<T, most_rows * deepest_block> columns;
  for (std::int64_t row = 0; row < block.m; row += most_rows) {
    BlockProduct<T> part = block.rows(row, std::min(most_rows, block.m - row));
    // The last copy overlaps the one before, so that all have one length.
    const std::int64_t back = std::min(row, most_rows - part.m);
    const Matrix<T> from = block.a.from(row - back, 0);
    Tiles::vectorize([from, to = columns.data(), m = block.m, k = block.k] {
      for (std::int64_t l = 0; l < k; ++l) {
        if (m >= most_rows) {
          copy_vectors<most_rows, Tiles::lanes>(from.at(0, l), to + l * most_rows);
        } else {
          std::copy_n(from.at(0, l), m, to + l * most_rows);
        }
      }
    });
    part.a = {columns.data() + back, 1, most_rows};
    multiply_bands<Tiles>(part, next_block);
  }
}

template <class Tiles, class T>
[[gnu::noinline]] void multiply_blocks(const Product<T>& p) {
  constexpr std::int64_t step = Tiles::strip_width;
  constexpr std::int64_t capacity = block_bytes / sizeof(T);
  const std::int64_t depth = even_part(p.k, deepest_block, 4);
  const std::int64_t width = even_part(p.n, capacity / depth / step * step, step);
  alignas(64) std::array<T, capacity> strips;

  for (std::int64_t column = 0; column < p.n; column += width) {
    for (std::int64_t front = 0; front < p.k; front += depth) {
      BlockProduct<T> block{p.part(0, column, p.m, std::min(width, p.n - column)), step};
      block.a = block.a.from(0, front);
      block.b = block.b.from(front, 0);
      block.k = std::min(depth, p.k - front);
      if (front > 0) block.start = block.c;
      if (p.b.column_stride != 1 || block.n % step != 0 ||
          !is_compact<T>(block.k, p.b.row_stride)) {
        Tiles::vectorize([b = block.b, k = block.k, n = block.n, to = strips.data()] {
          pack_strips<Tiles::strip_width>(b, k, n, to);
        });
        block.b = {strips.data(), step};
        block.strip_step = step * block.k;
      }

      const std::int64_t next_front = front + depth < p.k ? front + depth : 0;
      const std::int64_t next_column = next_front > 0 ? column : column + width;
      const std::int64_t tiles = divide_up(p.m, Tiles::band_rows) * divide_up(block.n, step);
      Prefetcher next_block =
          next_column < p.n
              ? Prefetcher(p.b.from(next_front, next_column), std::min(depth, p.k - next_front),
                           std::min(width, p.n - next_column), tiles)
              : Prefetcher(Matrix<T>{p.ahead.data(), 0}, p.ahead.empty() ? 0 : 1,
                           std::ssize(p.ahead), tiles);
      multiply_block<Tiles>(block, next_block);
    }
  }
}

}  // namespace

template <class T>
void multiply_in_tiles(const Product<T>& p) {
  if (widest_vectors() == Vectors::avx512) {
    multiply_blocks<Tiling<T, 64>>(p);
  } else {
    multiply_blocks<Tiling<T, 32>>(p);
  }
}

template void multiply_in_tiles(const Product<float>&);
template void multiply_in_tiles(const Product<double>&);

}  // namespace lockstep::detail::cpu
