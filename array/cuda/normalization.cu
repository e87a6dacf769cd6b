// Softmax and layer norm, in which a block works on one row. A thread writes only elements that it
// alone reads, so an output may be an input.
#include <cmath>
#include <functional>
#include <limits>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/cuda/reduction.cuh>

namespace lockstep::detail::cuda {
namespace {

template <int threads, class T>
__global__ void softmax_rows(Softmax kind, std::int64_t rows, std::int64_t n, const T* input,
                             T* output) {
  constexpr T lowest = -std::numeric_limits<T>::infinity();
  for (const std::int64_t row : block_rows(rows)) {
    const T* x = input + row * n;
    T* y = output + row * n;
    T peak = lowest;
    for (const std::int64_t i : thread_columns(n)) peak = Larger()(peak, x[i]);
    peak = across_block<threads>(peak, Larger());
    const bool blank = kind == Softmax::masked && peak == lowest;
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

void CudaKernels::softmax_backward(Softmax kind, const Array& grad, const Array& result,
                                   const Output& output) const {
  if (grad.numel() == 0) return;
  const std::int64_t n = grad.size(-1);
  const std::int64_t rows = grad.numel() / n;
  for_rows(grad.dtype(), n, [&]<int threads, class T>() {
    launch_blocks(queue_, rows, threads, softmax_row_gradients<threads, T>, kind == Softmax::log,
                  rows, n, grad.data<T>(), result.data<T>(), output.data<T>());
  });
}

namespace {

template <int threads, class T>
__global__ void layer_norm_rows(std::int64_t rows, std::int64_t n, const T* input, const T* weight,
                                const T* bias, T eps, bool centred, T* statistics, T* output) {
  for (const std::int64_t row : block_rows(rows)) {
    const T* x = input + row * n;
    T mean = 0;
    if (centred) {
      // In double, or the mean of equal values could differ from them by more than sqrt(eps).
      double sum = 0;
      for (const std::int64_t i : thread_columns(n)) sum += x[i];
      mean = static_cast<T>(block_sum<threads>(sum) / static_cast<double>(n));
    }
    const T squares =
        row_sum<threads>(n, [&](std::int64_t i) { return (x[i] - mean) * (x[i] - mean); });
    const T scale = 1 / std::sqrt(squares / static_cast<T>(n) + eps);
    if (threadIdx.x == 0) {
      statistics[2 * row] = mean;
      statistics[2 * row + 1] = scale;
    }
    for (const std::int64_t i : thread_columns(n)) {
      T y = (x[i] - mean) * scale;
      if (weight != nullptr) y *= weight[i];
      if (bias != nullptr) y += bias[i];
      output[row * n + i] = y;
    }
  }
}

/// What layer_norm_rows() computed before its weight and bias, found again from its statistics.
template <class T>
struct Normalized {
  __device__ T scale(std::int64_t row) const { return statistics[2 * row + 1]; }
  __device__ T at(std::int64_t element, std::int64_t row) const {
    return (input[element] - statistics[2 * row]) * scale(row);
  }

  const T* input;
  const T* statistics;
};

template <int threads, class T>
__global__ void layer_norm_backward_rows(std::int64_t rows, std::int64_t n, const T* grad,
                                         Normalized<T> normalized, const T* weight, bool centred,
                                         T* input_grad) {
  for (const std::int64_t row : block_rows(rows)) {
    const auto scaled_grad = [&](std::int64_t i) {
      return weight != nullptr ? grad[row * n + i] * weight[i] : grad[row * n + i];
    };
    const TwoSums<T> sums = row_sum<threads, TwoSums<double>>(n, [&](std::int64_t i) {
      return TwoSums<T>{scaled_grad(i), scaled_grad(i) * normalized.at(row * n + i, row)};
    });
    const T shift = centred ? sums.plain / static_cast<T>(n) : 0;
    const T slope = sums.weighted / static_cast<T>(n);
    for (const std::int64_t i : thread_columns(n)) {
      input_grad[row * n + i] = (scaled_grad(i) - shift - slope * normalized.at(row * n + i, row)) *
                                normalized.scale(row);
    }
  }
}

/// The gradients of the bias and of the weight.
template <class T>
struct AffineGradientFold : ColumnSums<T> {
  __device__ TwoSums<double> term(std::int64_t element, std::int64_t row,
                                  std::int64_t /*column*/) const {
    return {grad[element], grad[element] * normalized.at(element, row)};
  }

  const T* grad;
  Normalized<T> normalized;
};

Forward run_layer_norm(Queue& queue, const char* op, const LayerNormParams& params,
                       const Array& input, const Array& weight, const Array& bias) {
  const std::int64_t rows = input.size(0);
  const std::int64_t n = input.size(1);
  const Array output = empty_beside(input, {rows, n});
  const Array statistics = empty_beside(input, {rows, 2});
  const auto enqueue = [&]<int threads, class T>() {
    launch_blocks(queue, rows, threads, layer_norm_rows<threads, T>, rows, n, input.data<T>(),
                  data_or_null<T>(weight), data_or_null<T>(bias), static_cast<T>(params.eps),
                  params.centred, statistics.data<T>(), output.data<T>());
  };
  queue.run(op, bytes_of(input, output), [&] { for_rows(input.dtype(), n, enqueue); });
  return {output, statistics};
}

Array run_layer_norm_backward(Queue& queue, const char* op, const LayerNormParams& params,
                              const Array& grad, const Array& input, const Array& weight,
                              const Array& statistics, const Output& weight_grad,
                              const Output& bias_grad) {
  const std::int64_t rows = input.size(0);
  const std::int64_t n = input.size(1);
  Array input_grad = empty_beside(input, {rows, n});
  const auto enqueue = [&]<int threads, class T>() {
    const Normalized<T> normalized{input.data<T>(), statistics.data<T>()};
    launch_blocks(queue, rows, threads, layer_norm_backward_rows<threads, T>, rows, n,
                  grad.data<T>(), normalized, data_or_null<T>(weight), params.centred,
                  input_grad.data<T>());
    if (!weight_grad.defined() && !bias_grad.defined()) return;
    const ColumnSums<T> sums{data_or_null<T>(bias_grad), data_or_null<T>(weight_grad)};
    run_reduction(queue, {1, rows, n}, AffineGradientFold<T>{sums, grad.data<T>(), normalized});
  };
  queue.run(op, bytes_of(grad, input, input_grad), [&] { for_rows(input.dtype(), n, enqueue); });
  return input_grad;
}

}  // namespace

void offer_layer_norm(OpKernels& kernels, Queue& queue) {
  kernels.layer_norm.offer(std::bind_front(run_layer_norm, std::ref(queue)));
  kernels.layer_norm_backward.offer(std::bind_front(run_layer_norm_backward, std::ref(queue)));
}

}  // namespace lockstep::detail::cuda
