#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <array>

#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>
#include <lockstep/array/fail.h>
#include <lockstep/array/geometry.h>
#include <lockstep/array/scoped.h>

namespace lockstep::detail::cpu {
namespace {

/// The matrices in the last two dimensions of an array, as BLAS describes them.
template <class T>
class Matrices {
 public:
  explicit Matrices(const Array& array)
      : first_(array.data<T>()), shape_(array.shape()), strides_(array.strides()) {
    const std::int64_t rows = array.size(-2);
    const std::int64_t columns = array.size(-1);
    const std::int64_t row_pitch = rows == 1 ? columns : array.stride(-2);
    transposed = (columns > 1 && array.stride(-1) != 1) || row_pitch < columns;
    pitch = transposed ? (columns == 1 ? rows : array.stride(-1)) : row_pitch;
  }

  T* at(std::int64_t batch) const {
    T* matrix = first_;
    for (std::size_t dim = shape_.size() - 2; dim-- > 0;) {
      matrix += batch % shape_[dim] * strides_[dim];
      batch /= shape_[dim];
    }
    return matrix;
  }
  std::int64_t offset(std::int64_t row, std::int64_t column) const {
    return transposed ? column * pitch + row : row * pitch + column;
  }
  T element(const T* matrix, std::int64_t row, std::int64_t column) const {
    return matrix[offset(row, column)];
  }

  bool transposed;
  std::int64_t pitch;

 private:
  T* first_;
  Shape shape_;
  Shape strides_;
};

template <class T>
struct Product {
  Matrices<T> a;
  Matrices<T> b;
  Matrices<T> c;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  Write write;
};

/// The arguments of one call of sgemm.
struct Sgemm {
  void call() const {
    const dnnl_status_t status =
        dnnl_sgemm(a_transposed ? 'T' : 'N', b_transposed ? 'T' : 'N', m, n, k, 1.0F, a, a_pitch, b,
                   b_pitch, accumulates ? 1.0F : 0.0F, c, c_pitch);
    if (status != dnnl_success) {
      fail("matmul: oneDNN failed with status {} on [{}, {}] times [{}, {}]",
           static_cast<int>(status), m, k, k, n);
    }
  }

  bool a_transposed, b_transposed, accumulates;
  std::int64_t m, n, k;
  const float *a, *b;
  float* c;
  std::int64_t a_pitch, b_pitch, c_pitch;
};

/// oneDNN often reads the rows of b where they lie. Rows that are a multiple of 2 KiB apart then
/// evict one another from the cache, which halves its speed, so these are first copied to another
/// pitch.
void call_on_panels(const Sgemm& whole) {
  constexpr std::int64_t side = 256;
  constexpr std::int64_t pitch = side + 16;
  const Array panel = Array::empty({side, pitch});
  for (std::int64_t front = 0; front < whole.k; front += side) {
    for (std::int64_t column = 0; column < whole.n; column += side) {
      Sgemm part = whole;
      part.n = std::min(side, whole.n - column);
      part.k = std::min(side, whole.k - front);
      for (std::int64_t row = 0; row < part.k; ++row) {
        std::copy_n(whole.b + (front + row) * whole.b_pitch + column, part.n,
                    panel.data<float>() + row * pitch);
      }
      part.a += whole.a_transposed ? front * whole.a_pitch : front;
      part.b = panel.data<float>();
      part.b_pitch = pitch;
      part.c += column;
      part.accumulates = whole.accumulates || front > 0;
      part.call();
    }
  }
}

/// The part of one product that starts at (row, column) of c, and is at most `side` high and wide.
void multiply_block(const Product<float>& p, std::int64_t batch, std::int64_t row,
                    std::int64_t column, std::int64_t side) {
  const Sgemm block{.a_transposed = p.a.transposed,
                    .b_transposed = p.b.transposed,
                    .accumulates = p.write == Write::accumulate,
                    .m = std::min(side, p.m - row),
                    .n = std::min(side, p.n - column),
                    .k = p.k,
                    .a = p.a.at(batch) + p.a.offset(row, 0),
                    .b = p.b.at(batch) + p.b.offset(0, column),
                    .c = p.c.at(batch) + p.c.offset(row, column),
                    .a_pitch = p.a.pitch,
                    .b_pitch = p.b.pitch,
                    .c_pitch = p.c.pitch};
  const bool rows_collide = !block.b_transposed && block.b_pitch % 512 == 0 && block.k > 64;
  const bool copy_pays = block.m >= 16 && (omp_get_max_threads() == 1 || omp_in_parallel() != 0);
  if (rows_collide && copy_pays) {
    call_on_panels(block);
  } else {
    block.call();
  }
}

void multiply(const Product<float>& p, std::int64_t batch) {
  // oneDNN takes its number of threads from OpenMP's setting, which the program may rely on too.
  const OnExit restore([threads = omp_get_max_threads()] { omp_set_num_threads(threads); });
  if (!FixedSums::are_wanted()) {
    omp_set_num_threads(team_size());
    return multiply_block(p, batch, 0, 0, std::max(p.m, p.n));
  }
  // How oneDNN cuts up a product depends on its threads, so it gets fixed blocks and one thread
  // each.
  constexpr std::int64_t side = 512;
  omp_set_num_threads(1);
  const std::int64_t across = divide_up(p.n, side);
  parallel_for(divide_up(p.m, side) * across, 1, [&](std::int64_t block, std::int64_t /*end*/) {
    multiply_block(p, batch, block / across * side, block % across * side, side);
  });
}

// oneDNN has no float64 GEMM. This one copies a panel of b that fits the cache, and keeps a tile
// of c in registers while it passes over the panel.

constexpr std::int64_t tile_rows = 4;
constexpr std::int64_t tile_columns = 8;
constexpr std::int64_t panel_depth = 256;
using TileRow = std::array<double, tile_columns>;
using Tile = std::array<TileRow, tile_rows>;

/// The part of b that starts at a row and a column, padded with zeros to a tile's width.
class Panel {
 public:
  Panel(const Product<double>& p, const double* b, std::int64_t front, std::int64_t column)
      : front_(front),
        depth_(std::min(panel_depth, p.k - front)),
        width_(std::min(tile_columns, p.n - column)) {
    for (std::int64_t l = 0; l < depth_; ++l) {
      for (std::int64_t j = 0; j < tile_columns; ++j) {
        rows_[l][j] = j < width_ ? p.b.element(b, front + l, column + j) : 0;
      }
    }
  }

  /// Its share of the tile of c that starts at `row`, and lies at `c`.
  void multiply_into(const Product<double>& p, const double* a, std::int64_t row, double* c) const {
    Tile tile{};
    for (std::int64_t l = 0; l < depth_; ++l) {
      for (std::int64_t i = 0; i < tile_rows; ++i) {
        const double factor = p.a.element(a, std::min(row + i, p.m - 1), front_ + l);
#pragma omp simd
        for (std::int64_t j = 0; j < tile_columns; ++j) tile[i][j] += factor * rows_[l][j];
      }
    }
    const bool adds = front_ > 0 || p.write == Write::accumulate;
    for (std::int64_t i = 0; i < std::min(tile_rows, p.m - row); ++i) {
      double* out = c + i * p.c.pitch;
      for (std::int64_t j = 0; j < width_; ++j) out[j] = adds ? out[j] + tile[i][j] : tile[i][j];
    }
  }

 private:
  std::int64_t front_;
  std::int64_t depth_;
  std::int64_t width_;
  std::array<TileRow, panel_depth> rows_;
};

void multiply(const Product<double>& p, std::int64_t batch) {
  const double* a = p.a.at(batch);
  const double* b = p.b.at(batch);
  double* c = p.c.at(batch);
  for_each_item((p.n + tile_columns - 1) / tile_columns, p.m * p.k, [=, &p](std::int64_t strip) {
    const std::int64_t column = strip * tile_columns;
    for (std::int64_t front = 0; front < p.k; front += panel_depth) {
      const Panel panel(p, b, front, column);
      for (std::int64_t row = 0; row < p.m; row += tile_rows) {
        panel.multiply_into(p, a, row, c + row * p.c.pitch + column);
      }
    }
  });
}

}  // namespace

void CpuKernels::gemm(const Array& a, const Array& b, Write write, const Output& output) const {
  if (output.numel() == 0) return;
  if (a.size(-1) == 0) {
    if (write == Write::overwrite) fill(0, output);
    return;
  }
  if (compute_dtype(output.dtype()) != output.dtype()) {
    const auto in_float32 = [this](const Array& narrow) {
      Output wide(Array::empty(narrow.shape()));
      copy(narrow, wide);
      return wide;
    };
    const Output sums =
        write == Write::accumulate ? in_float32(output) : Output(Array::empty(output.shape()));
    gemm(in_float32(a), in_float32(b), write, sums);
    copy(sums, output);
    return;
  }
  for_real(output.dtype(), [&]<class T>() {
    const Product<T> product{
        Matrices<T>(a), Matrices<T>(b), Matrices<T>(output), output.size(-2), output.size(-1),
        a.size(-1),     write};
    const std::int64_t batches = output.numel() / (product.m * product.n);
    // With too few matrices to go round, the threads share each of them instead.
    const std::int64_t grain =
        batches < team_size() ? batches : grain_for(product.m * product.n * product.k);
    parallel_for(batches, grain, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t batch = begin; batch < end; ++batch) multiply(product, batch);
    });
  });
}

}  // namespace lockstep::detail::cpu
