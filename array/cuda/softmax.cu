// A thread writes only the elements that it alone reads, so the output may be an input.
#include <cmath>
#include <limits>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/cuda/rows.cuh>

namespace lockstep::detail::cuda {
namespace {

struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return functor::Maximum::of(a, b);
  }
};

template <int threads, class T>
__global__ void softmax_rows(Softmax kind, std::int64_t rows, std::int64_t n, const T* input,
                             T* output) {
  constexpr T minus_infinity = -std::numeric_limits<T>::infinity();
  for (const std::int64_t row : block_rows(rows)) {
    const T* x = input + row * n;
    T* y = output + row * n;
    T peak = minus_infinity;
    for (const std::int64_t i : thread_columns(n)) peak = Larger()(peak, x[i]);
    peak = across_block<threads>(peak, Larger());
    const bool blank = kind == Softmax::masked && peak == minus_infinity;
    if (blank) peak = 0;

    const T total = row_sum<threads>(n, [&](std::int64_t i) { return math::exp(x[i] - peak); });

    if (kind == Softmax::log) {
      const T log_total = std::log(total);
      for (const std::int64_t i : thread_columns(n)) y[i] = x[i] - peak - log_total;
    } else {
      const T scale = blank ? 0 : 1 / total;
      for (const std::int64_t i : thread_columns(n)) y[i] = math::exp(x[i] - peak) * scale;
    }
  }
}

template <int threads, class T>
__global__ void softmax_row_gradients(bool is_log, std::int64_t rows, std::int64_t n, const T* grad,
                                      const T* result, T* output) {
  for (const std::int64_t row : block_rows(rows)) {
    const T* dy = grad + row * n;
    const T* y = result + row * n;
    T* dx = output + row * n;
    const T total =
        row_sum<threads>(n, [&](std::int64_t i) { return is_log ? dy[i] : dy[i] * y[i]; });
    for (const std::int64_t i : thread_columns(n)) {
      dx[i] = is_log ? dy[i] - math::exp(y[i]) * total : y[i] * (dy[i] - total);
    }
  }
}

}  // namespace

void CudaKernels::softmax(Softmax kind, const Array& input, const Output& output) const {
  if (input.numel() == 0) return;
  const std::int64_t n = input.size(-1);
  const std::int64_t rows = input.numel() / n;
  for_rows(input.dtype(), n, [&]<int threads, class T>() {
    launch_blocks(queue_, rows, threads, softmax_rows<threads, T>, kind, rows, n, input.data<T>(),
                  output.data<T>());
  });
}

void CudaKernels::softmax_gradient(Softmax kind, const Array& grad, const Array& result,
                                   const Output& output) const {
  if (grad.numel() == 0) return;
  const std::int64_t n = grad.size(-1);
  const std::int64_t rows = grad.numel() / n;
  for_rows(grad.dtype(), n, [&]<int threads, class T>() {
    launch_blocks(queue_, rows, threads, softmax_row_gradients<threads, T>, kind == Softmax::log,
                  rows, n, grad.data<T>(), result.data<T>(), output.data<T>());
  });
}

}  // namespace lockstep::detail::cuda
