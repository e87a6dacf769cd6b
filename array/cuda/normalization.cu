// Softmax and layer norm, in which a block works on one row, and batch norm, which reduces along
// columns. A thread writes only elements that it alone reads, so an output may be an input.
#include <cmath>
#include <functional>
#include <limits>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/cuda/reduction.cuh>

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

/// The sums of some factor f, and of f times a deviation.
template <class T>
struct TwoSums {
  __device__ TwoSums operator+(const TwoSums& other) const {
    return {plain + other.plain, weighted + other.weighted};
  }
  template <class Other>
  __device__ explicit operator TwoSums<Other>() const {
    return {static_cast<Other>(plain), static_cast<Other>(weighted)};
  }

  T plain;
  T weighted;
};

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

/// The part of a Fold that stores two sums for each column. Either pointer may be null.
template <class T>
struct ColumnSums {
  using Value = TwoSums<double>;
  using Combine = Plus;

  __device__ void finish(std::int64_t column, Value sums) const {
    if (plain != nullptr) plain[column] = static_cast<T>(sums.plain);
    if (weighted != nullptr) weighted[column] = static_cast<T>(sums.weighted);
  }

  T* plain;
  T* weighted;
};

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

template <class T>
struct BatchNormFold : ColumnSums<T> {
  __device__ TwoSums<double> term(std::int64_t element, std::int64_t /*row*/,
                                  std::int64_t column) const {
    const T deviation = x[element] - centre[column];
    const T factor = y != nullptr ? y[element] : deviation;
    return {factor, factor * deviation};
  }

  const T* x;
  const T* centre;
  const T* y;
};

template <class T>
__global__ void scale_columns(std::int64_t count, std::int64_t n, const T* x, const T* centre,
                              const T* scale, const T* shift, const T* y, const T* y_scale,
                              T* output) {
  for (const std::int64_t item : thread_items(count)) {
    const std::int64_t column = item % n;
    const T value = (x[item] - centre[column]) * scale[column] + shift[column];
    output[item] = y != nullptr ? value + y[item] * y_scale[column] : value;
  }
}

Forward run_layer_norm(Queue& queue, const char* /*op*/, const LayerNormParams& params,
                       const Array& input, const Array& weight, const Array& bias) {
  const std::int64_t rows = input.size(0);
  const std::int64_t n = input.size(1);
  const Array output = empty_beside(input, {rows, n});
  const Array statistics = empty_beside(input, {rows, 2});
  for_rows(input.dtype(), n, [&]<int threads, class T>() {
    launch_blocks(queue, rows, threads, layer_norm_rows<threads, T>, rows, n, input.data<T>(),
                  data_or_null<T>(weight), data_or_null<T>(bias), static_cast<T>(params.eps),
                  params.centred, statistics.data<T>(), output.data<T>());
  });
  return {output, statistics};
}

Array run_layer_norm_backward(Queue& queue, const char* /*op*/, const LayerNormParams& params,
                              const Array& grad, const Array& input, const Array& weight,
                              const Array& statistics, const Output& weight_grad,
                              const Output& bias_grad) {
  const std::int64_t rows = input.size(0);
  const std::int64_t n = input.size(1);
  Array input_grad = empty_beside(input, {rows, n});
  for_rows(input.dtype(), n, [&]<int threads, class T>() {
    const Normalized<T> normalized{input.data<T>(), statistics.data<T>()};
    launch_blocks(queue, rows, threads, layer_norm_backward_rows<threads, T>, rows, n,
                  grad.data<T>(), normalized, data_or_null<T>(weight), params.centred,
                  input_grad.data<T>());
    if (!weight_grad.defined() && !bias_grad.defined()) return;
    const ColumnSums<T> sums{data_or_null<T>(bias_grad), data_or_null<T>(weight_grad)};
    run_reduction(queue, {1, rows, n}, AffineGradientFold<T>{sums, grad.data<T>(), normalized});
  });
  return input_grad;
}

}  // namespace

void CudaKernels::batch_norm_sums(const Array& x, const Array& centre, const Array& y,
                                  const Output& output) const {
  const std::int64_t n = x.size(1);
  for_real(x.dtype(), [&]<class T>() {
    const ColumnSums<T> sums{output.data<T>(), output.data<T>() + n};
    run_reduction(queue_, {1, x.size(0), n},
                  BatchNormFold<T>{sums, x.data<T>(), centre.data<T>(), data_or_null<T>(y)});
  });
}

void CudaKernels::batch_norm_affine(const Array& x, const Array& centre, const Array& scale,
                                    const Array& shift, const Array& y, const Array& y_scale,
                                    const Output& output) const {
  for_real(x.dtype(), [&]<class T>() {
    launch_items(queue_, scale_columns<T>, x.numel(), x.size(1), x.data<T>(), centre.data<T>(),
                 scale.data<T>(), shift.data<T>(), data_or_null<T>(y), data_or_null<T>(y_scale),
                 output.data<T>());
  });
}

void offer_layer_norm(OpKernels& kernels, Queue& queue) {
  kernels.layer_norm.offer(std::bind_front(run_layer_norm, std::ref(queue)));
  kernels.layer_norm_backward.offer(std::bind_front(run_layer_norm_backward, std::ref(queue)));
}

}  // namespace lockstep::detail::cuda
