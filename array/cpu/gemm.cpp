// GEMM above the single-threaded kernel in tiles.cpp: the choice between that kernel and oneDNN,
// pairwise summation along a long k, and the division of a product among threads.
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <functional>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail::cpu {
namespace {

/// `start` is null or c.
void call_sgemm(const Product<float>& p) {
  const auto form = [](Matrix<float> x) { return x.column_stride == 1 ? 'N' : 'T'; };
  const auto pitch = [](Matrix<float> x, std::int64_t columns) {
    return x.column_stride == 1 ? std::max(x.row_stride, columns) : x.column_stride;
  };
  const dnnl_status_t status = dnnl_sgemm(
      form(p.a), form(p.b), p.m, p.n, p.k, 1.0F, p.a.first, pitch(p.a, p.k), p.b.first,
      pitch(p.b, p.n), p.start.first != nullptr ? 1.0F : 0.0F, p.c.first, pitch(p.c, p.n));
  if (status != dnnl_success) {
    fail("matmul: oneDNN failed with status {} on [{}, {}] times [{}, {}]",
         static_cast<int>(status), p.m, p.k, p.k, p.n);
  }
}

/// oneDNN often reads the rows of b where they lie. Rows that are a multiple of 2 KiB apart then
/// evict one another from the cache, which halves its speed, so these are first copied to another
/// pitch.
void call_on_panels(const Product<float>& whole) {
  constexpr std::int64_t side = 256;
  constexpr std::int64_t pitch = side + 16;
  const Array panel = Array::empty({side, pitch});
  for (std::int64_t front = 0; front < whole.k; front += side) {
    for (std::int64_t column = 0; column < whole.n; column += side) {
      Product<float> part = whole.part(0, column, whole.m, std::min(side, whole.n - column));
      part.k = std::min(side, whole.k - front);
      for (std::int64_t row = 0; row < part.k; ++row) {
        std::copy_n(part.b.at(front + row, 0), part.n, panel.data<float>() + row * pitch);
      }
      part.a = part.a.from(0, front);
      part.b = {panel.data<float>(), pitch};
      if (front > 0) part.start = part.c;
      call_sgemm(part);
    }
  }
}

void call_onednn(Product<float> p) {
  if (p.start.first != nullptr && p.start.first != p.c.first) {
    for (std::int64_t row = 0; row < p.m; ++row) {
      std::copy_n(p.start.at(row, 0), p.n, p.c.at(row, 0));
    }
    p.start = p.c;
  }
  const bool rows_collide = p.b.column_stride == 1 && p.b.row_stride % 512 == 0 && p.k > 64;
  const bool copy_pays = p.m >= 16 && (omp_get_max_threads() == 1 || omp_in_parallel() != 0);
  if (rows_collide && copy_pays) {
    call_on_panels(p);
  } else {
    call_sgemm(p);
  }
}

}  // namespace

void multiply_with_onednn(const Product<float>& p) {
  // oneDNN takes its number of threads from OpenMP's setting, which the program may rely on too.
  const OnExit restore([threads = omp_get_max_threads()] { omp_set_num_threads(threads); });
  if (!FixedSums::are_wanted()) {
    omp_set_num_threads(team_size());
    return call_onednn(p);
  }
  // How oneDNN cuts up a product depends on its threads, so it gets fixed blocks and one thread
  // each.
  constexpr std::int64_t side = 512;
  omp_set_num_threads(1);
  const std::int64_t across = divide_up(p.n, side);
  parallel_for(divide_up(p.m, side) * across, 1, [&](std::int64_t block, std::int64_t /*end*/) {
    const std::int64_t row = block / across * side;
    const std::int64_t column = block % across * side;
    call_onednn(p.part(row, column, std::min(side, p.m - row), std::min(side, p.n - column)));
  });
}

namespace {

#if defined(__x86_64__)
constexpr bool onednn_is_tuned = true;
#else
constexpr bool onednn_is_tuned = false;
#endif

/// Multiplications that are worth giving to another thread.
constexpr std::int64_t grain_multiplications = std::int64_t{1} << 18;

// The longest k that is not cut into pieces. A product of matrices sums blocks of a few hundred
// terms apart, but oneDNN multiplies by a vector with one accumulator for each result.
constexpr std::int64_t longest_matrix_sum = 16384;
constexpr std::int64_t longest_vector_sum = 1024;

/// Pairwise summation: halves k until it is at most `longest`, and adds the products of the halves.
/// The rounding error then grows with the logarithm of k, and k alone fixes the order.
template <class T>
void multiply_pairwise(const Product<T>& p, std::int64_t longest,
                       void (*multiply_piece)(const Product<T>&)) {
  if (p.k <= longest) return multiply_piece(p);
  Product<T> front = p;
  front.k = divide_up(p.k, 512) * 256;  // About half, in multiples of 256.
  multiply_pairwise(front, longest, multiply_piece);

  const Array scratch = Array::empty({p.m, p.n}, dtype_of<T>());
  const Matrix<T> back{scratch.data<T>(), p.n};
  multiply_pairwise({p.a.from(0, front.k), p.b.from(front.k, 0), back, p.m, p.n, p.k - front.k},
                    longest, multiply_piece);
  for (std::int64_t row = 0; row < p.m; ++row) {
    T* sums = p.c.at(row, 0);
    std::transform(sums, sums + p.n, back.at(row, 0), sums, std::plus<T>());
  }
}

/// Our micro-kernel beats oneDNN with AVX2 and AVX-512. oneDNN is better on older x86-64
/// processors, and for a few rows or one column, but has no float64. Elsewhere it has only a
/// reference loop.
template <class T>
void multiply_fastest(const Product<T>& p) {
  if constexpr (std::is_same_v<T, float> && onednn_is_tuned) {
    if (p.m < 4 || p.n == 1) return multiply_pairwise(p, longest_vector_sum, multiply_with_onednn);
    if (widest_vectors() == Vectors::baseline) {
      return multiply_pairwise(p, longest_matrix_sum, multiply_with_onednn);
    }
  }
  multiply(p);
}

template <class T>
void multiply_all(const Array& a, const Array& b, const Array& start, const Array& output) {
  const Matrices<T> as(a);
  const Matrices<T> bs(b);
  const Matrices<T> cs(output);
  const std::int64_t m = output.size(-2);
  const std::int64_t n = output.size(-1);
  const std::int64_t k = a.size(-1);
  const std::int64_t batches = output.numel() / (m * n);
  // With fewer matrices than threads, the threads divide each matrix instead.
  const std::int64_t grain = batches < team_size() ? batches : grain_for(m * n * k);
  parallel_for(batches, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t batch = begin; batch < end; ++batch) {
      Product<T> product{as.at(batch), bs.at(batch), cs.at(batch), m, n, k};
      if (start.defined()) {
        product.start = start.dim() == 1 ? Matrix<T>{start.data<T>(), 0} : product.c;
      }
      multiply_fastest(product);
    }
  });
}

bool suits_bfloat16_instructions(const Array& a, const Array& output) {
  constexpr std::int64_t shortest_side = 16;
  return a.dtype() == Dtype::bfloat16 && output.dim() == 2 &&
         std::min({a.size(0), a.size(1), output.size(1)}) >= shortest_side &&
         !FixedSums::are_wanted() && has_bfloat16_instructions();
}

template <class T>
void multiply_on_threads(const Product<T>& p) {
  const std::int64_t threads =
      std::min<std::int64_t>(free_threads(), p.m * p.n * p.k / grain_multiplications);
  if (threads <= 1) return multiply_in_tiles(p);
  // The squarest parts read the least of a and b.
  std::int64_t height = p.m;
  std::int64_t width = p.n;
  for (std::int64_t down = 1; down <= threads; ++down) {
    const std::int64_t rows = divide_up(divide_up(p.m, down), 2) * 2;
    const std::int64_t columns = divide_up(divide_up(p.n, threads / down), 32) * 32;
    const auto cost = [](std::int64_t m, std::int64_t n) { return (m + 8) * (n + 8); };
    if (cost(rows, columns) >= cost(height, width)) continue;
    height = rows;
    width = columns;
  }
  const std::int64_t across = divide_up(p.n, width);
  parallel_for(divide_up(p.m, height) * across, 1, [&](std::int64_t part, std::int64_t /*end*/) {
    const std::int64_t row = part / across * height;
    const std::int64_t column = part % across * width;
    multiply_in_tiles(
        p.part(row, column, std::min(height, p.m - row), std::min(width, p.n - column)));
  });
}

}  // namespace

template <class T>
void multiply(const Product<T>& p) {
  multiply_pairwise(p, longest_matrix_sum, multiply_on_threads<T>);
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

void CpuKernels::gemm(const Array& a, const Array& b, Write write, const Output& output) const {
  if (output.numel() == 0) return;
  if (a.size(-1) == 0) {
    if (write == Write::overwrite) fill(0, output);
    return;
  }
  if (write == Write::overwrite && suits_bfloat16_instructions(a, output)) {
    const Array sums = Array::empty(output.shape());
    multiply_bfloat16(a, b, sums);
    return copy(sums, output);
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
  const Array none;
  const Array& start = write == Write::accumulate ? output : none;
  for_real(output.dtype(), [&]<class T>() { multiply_all<T>(a, b, start, output); });
}

/// Every row of the product starts from the bias, which saves a pass over the output.
void offer_linear(OpKernels& kernels) {
  kernels.linear.offer([](const char* op, const Array& a, const Array& b,
                          const Array& bias) -> std::optional<Array> {
    if (compute_dtype(a.dtype()) != a.dtype() || a.size(1) == 0) return std::nullopt;
    Output output(empty_beside(a, {a.size(0), b.size(1)}));
    if (output.numel() == 0) return output;
    launch(op, a.dtype() == Dtype::float32 ? multiply_all<float> : multiply_all<double>,
           gemm_operand(a, {}), gemm_operand(b, {}), bias.contiguous(), output);
    return output;
  });
}

}  // namespace lockstep::detail::cpu
