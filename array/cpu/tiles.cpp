// The micro-kernel of GotoBLAS and BLIS. A band of a few rows of a passes over b strip by strip,
// and a tile of c stays in registers: 6 rows of 4 vectors take 24 of AVX-512's 32, and 6 rows of 2
// take 12 of AVX2's 16. Each step broadcasts one element from each row of the band, and multiplies
// it by one row of the strip.
#include <algorithm>
#include <array>

#include <lockstep/array/cpu/tiles.h>
#include <lockstep/array/cpu/transpose.h>

namespace lockstep::detail::cpu {
namespace {

/// The steps between prefetches, in which a row of floats advances by one cache line.
constexpr std::int64_t steps_in_turn = 16;

/// c = start + sums for at most twice `lanes` - 1 elements, in ever narrower vectors.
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

template <class T, int lanes, int rows, int vectors>
class Tile {
 public:
  /// A tile that overhangs c repeats its last row.
  Tile(const BlockProduct<T>& p, std::int64_t top, std::int64_t left)
      : p_(p), top_(top), left_(left), last_(std::min<std::int64_t>(rows, p.m - top) - 1) {}

  void add_products(const T* strip, Prefetcher& ahead) {
    std::array<const T*, rows> a;
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) a[i] = p_.a.at(top_ + std::min<std::int64_t>(i, last_), 0);
    if (p_.k >= 2 * steps_in_turn) prefetch_c();
    const std::int64_t along = p_.a.column_stride;
    const std::int64_t pitch = p_.b.row_stride;
    for (std::int64_t at : p_.segments) {
      for (std::int64_t left = p_.k; left > 0; left -= steps_in_turn) {
        ahead.advance();
        if (along == 1 && left_ == 0) prefetch_next_band(a, at);
        if (vectors <= 2 && along == 1 && left >= steps_in_turn) {
          add_turn(a, at, strip, pitch);
          at += steps_in_turn;
          strip += steps_in_turn * pitch;
          continue;
        }
        for (std::int64_t steps = std::min(left, steps_in_turn); steps > 0; --steps) {
          add_step(a, at, strip);
          at += along;
          strip += pitch;
        }
      }
    }
  }

  void store() {
    if (last_ + 1 < rows || left_ + width > p_.n) return store_overhanging();
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) {
        if (p_.start.first != nullptr)
          sums_[i][j] += vector_at<lanes>(row_of(p_.start, i) + j * lanes).lanes;
        vector_at<lanes>(row_of(p_.c, i) + j * lanes).lanes = sums_[i][j];
      }
    }
  }

 private:
  static constexpr std::int64_t width = std::int64_t{vectors} * lanes;

  T* row_of(Matrix<T> matrix, std::int64_t i) const {
    return matrix.first + (top_ + i) * matrix.row_stride + left_;
  }

  void add_step(const std::array<const T*, rows>& a, std::int64_t at, const T* strip) {
    std::array<Vector<T, lanes>, vectors> of_b;
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) of_b[j] = vector_at<lanes>(strip + j * lanes).lanes;
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
      const T factor = a[i][at];
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) sums_[i][j] += factor * of_b[j];
    }
  }

  /// A narrow tile loads as often as it multiplies. Constant offsets make those loads cheaper.
  void add_turn(std::array<const T*, rows> a, std::int64_t at, const T* strip, std::int64_t pitch) {
#pragma GCC unroll 8
    for (const T*& row : a) {
      row += at;
      asm("" : "+r"(row));  // Or else the compiler would index each row by `at` again.
    }
#pragma GCC unroll 16
    for (std::int64_t step = 0; step < steps_in_turn; ++step, strip += pitch)
      add_step(a, step, strip);
  }

  void prefetch_c() const {
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (std::int64_t j = width - 1; j >= 0; j -= 64 / sizeof(T))
        __builtin_prefetch(row_of(p_.c, i) + j, 1);
    }
  }

  void prefetch_next_band(const std::array<const T*, rows>& a, std::int64_t at) const {
#pragma GCC unroll 8
    for (const T* row : a) __builtin_prefetch(row + at + rows * p_.a.row_stride);
  }

  void store_overhanging() const {
    std::array<T, rows * width> spare;
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j)
        vector_at<lanes>(&spare[i * width + std::int64_t{j} * lanes]).lanes = sums_[i][j];
    }
    const std::int64_t count = std::min(width, p_.n - left_);
#pragma GCC unroll 1
    for (std::int64_t i = 0; i <= last_; ++i) {
      T* start = p_.start.first != nullptr ? row_of(p_.start, i) : nullptr;
      for (std::int64_t done = 0; done < count; done += lanes) {
        finish_row<lanes>(&spare[i * width], start, row_of(p_.c, i), std::min(count, done + lanes),
                          done);
      }
    }
  }

  const BlockProduct<T>& p_;
  std::int64_t top_;
  std::int64_t left_;
  std::int64_t last_;
  std::array<std::array<Vector<T, lanes>, vectors>, rows> sums_{};
};

/// Some rows and columns of c.
struct Rectangle {
  std::int64_t top;
  std::int64_t bottom;
  std::int64_t left;
  std::int64_t right;
};

template <class T, int lanes, int rows, int vectors>
[[gnu::noinline]] void multiply_tiles(const BlockProduct<T>& given, const Rectangle& part,
                                      Prefetcher& ahead) {
  T* const first_strip = given.b.from(0, part.left).first;
  vectorized_for<lanes * sizeof(T)>([&] {
    const BlockProduct<T> p = given;
    for (std::int64_t top = part.top; top < part.bottom; top += rows) {
      const T* strip = first_strip;
      for (std::int64_t left = part.left; left < part.right;
           left += std::int64_t{vectors} * lanes) {
        Tile<T, lanes, rows, vectors> tile(p, top, left);
        tile.add_products(strip, ahead);
        tile.store();
        strip += p.b.strip_stride;
      }
    }
  });
}

/// Tiles of four rows take what the tall ones leave. Fewer would stall on the latency of the FMAs,
/// so eight rows are cut into four and four, not six and two.
template <class T, int lanes, int vectors>
void multiply_rectangle(const BlockProduct<T>& p, const Rectangle& part, Prefetcher& ahead) {
  constexpr int registers_for_sums = lanes * sizeof(T) == 64 ? 24 : 12;
  constexpr int tall = std::min(registers_for_sums / vectors, 8);
  const std::int64_t rest = (part.bottom - part.top) % tall;
  std::int64_t border = rest > 4 ? part.bottom : part.bottom - rest;
  if (tall == 6 && rest > 0 && rest <= 2 && border > part.top) border -= tall;
  if (border > part.top) {
    multiply_tiles<T, lanes, tall, vectors>(p, {part.top, border, part.left, part.right}, ahead);
  }
  if (border < part.bottom) {
    multiply_tiles<T, lanes, 4, vectors>(p, {border, part.bottom, part.left, part.right}, ahead);
  }
}

/// The last strip, which has at most `vectors`.
template <class T, int lanes, int vectors>
void multiply_narrow_strip(const BlockProduct<T>& p, const Rectangle& part, Prefetcher& ahead) {
  if (part.right - part.left > std::int64_t{vectors - 1} * lanes) {
    multiply_rectangle<T, lanes, vectors>(p, part, ahead);
  } else if constexpr (vectors > 1) {
    multiply_narrow_strip<T, lanes, vectors - 1>(p, part, ahead);
  }
}

template <class T, int lanes, int vectors>
void multiply_strips(const BlockProduct<T>& p, Prefetcher& ahead) {
  constexpr std::int64_t width = std::int64_t{vectors} * lanes;
  const std::int64_t wide = std::min(p.n, (p.n + lanes - 1) / width * width);
  ahead.spread_over(divide_up(p.m, 8) * divide_up(p.n, width) * std::ssize(p.segments) *
                    divide_up(p.k, steps_in_turn));
  // A few bands at a time, so that a narrow strip finds them still in the cache.
  constexpr std::int64_t rows_together = 48;
  for (std::int64_t top = 0, bottom = 0; top < p.m; top = bottom) {
    bottom = p.m - top < 2 * rows_together ? p.m : top + rows_together;
    if (wide > 0) multiply_rectangle<T, lanes, vectors>(p, {top, bottom, 0, wide}, ahead);
    multiply_narrow_strip<T, lanes, vectors - 1>(p, {top, bottom, wide, p.n}, ahead);
  }
}

/// Reads each row of `from` in one pass.
template <class T>
void pack_rows(Matrix<T> from, std::int64_t rows, std::int64_t columns, Strips<T> to) {
  constexpr int lanes = 32 / sizeof(T);
  narrowly_vectorized([=, width = strip_width<T>()] {
    for (std::int64_t row = 0; row < rows; ++row) {
      T* target = to.first + row * to.row_stride;
      for (std::int64_t left = 0; left < columns; left += width, target += to.strip_stride) {
        T* source = from.first + row * from.row_stride + left;
        const std::int64_t count = std::min(width, columns - left);
        std::int64_t done = 0;
        for (; done + lanes <= count; done += lanes)
          copy_vectors<lanes, lanes>(source + done, target + done);
        finish_row<lanes / 2, T>(source, nullptr, target, count, done);
      }
    }
  });
}

}  // namespace

template <class T>
void pack_strips(Matrix<T> from, std::int64_t rows, std::int64_t columns, Strips<T> to) {
  const std::int64_t width = strip_width<T>();
  if (columns % tile_lanes<T>() != 0) {
    // The lanes that are left over are multiplied too, which is slow if they hold subnormals.
    std::fill_n(to.from(0, columns / width * width).first, rows * to.row_stride, T{0});
  }
  if (from.column_stride == 1) return pack_rows(from, rows, columns, to);
  for (std::int64_t left = 0; left < columns; left += width) {
    transpose(from.at(0, left), from.column_stride, to.from(0, left).first, to.row_stride,
              std::min(width, columns - left), rows);
  }
}

template <class T>
void multiply_block(const BlockProduct<T>& p, Prefetcher ahead) {
  if (widest_vectors() == Vectors::avx512) {
    multiply_strips<T, 64 / sizeof(T), 4>(p, ahead);
  } else {
    multiply_strips<T, usual_vector_bytes / sizeof(T), usual_vectors_across>(p, ahead);
  }
}

template void pack_strips(Matrix<float>, std::int64_t, std::int64_t, Strips<float>);
template void pack_strips(Matrix<double>, std::int64_t, std::int64_t, Strips<double>);
template void multiply_block(const BlockProduct<float>&, Prefetcher);
template void multiply_block(const BlockProduct<double>&, Prefetcher);

}  // namespace lockstep::detail::cpu
