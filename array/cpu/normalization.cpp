// Softmax and layer norm, which reduce along rows, and batch norm, which reduces along columns.
#include <cmath>
#include <limits>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

template <class T>
void softmax_row(Softmax kind, const T* x, T* y, std::int64_t n) {
  constexpr T minus_infinity = -std::numeric_limits<T>::infinity();
  T peak = fold_in_lanes(
      n, minus_infinity, [](T a, T b) { return a > b ? a : b; },
      [=](std::int64_t i) { return x[i]; });
  const bool blank = kind == Softmax::masked && peak == minus_infinity;
  if (blank) peak = 0;

  if (kind == Softmax::log) {
    const auto total =
        sum_in_lanes<T>(n, [=](std::int64_t i) { return math::exp_to_zero(x[i] - peak); });
    const T log_total = std::log(static_cast<T>(total));
    for (std::int64_t i = 0; i < n; ++i) y[i] = x[i] - peak - log_total;
    return;
  }
#pragma omp simd
  for (std::int64_t i = 0; i < n; ++i) y[i] = math::exp_to_zero(x[i] - peak);
  const auto total = static_cast<T>(sum_in_lanes<T>(n, [=](std::int64_t i) { return y[i]; }));
  const T scale = blank ? 0 : 1 / total;
  for (std::int64_t i = 0; i < n; ++i) y[i] *= scale;
}

template <class T>
void gradient_row(Softmax kind, const T* grad, const T* y, T* out, std::int64_t n) {
  if (kind == Softmax::log) {
    const auto total = static_cast<T>(sum_in_lanes<T>(n, [=](std::int64_t i) { return grad[i]; }));
#pragma omp simd
    for (std::int64_t i = 0; i < n; ++i) out[i] = grad[i] - math::exp(y[i]) * total;
  } else {
    const auto dot =
        static_cast<T>(sum_in_lanes<T>(n, [=](std::int64_t i) { return grad[i] * y[i]; }));
#pragma omp simd
    for (std::int64_t i = 0; i < n; ++i) out[i] = y[i] * (grad[i] - dot);
  }
}

}  // namespace

void CpuKernels::softmax(Softmax kind, const Array& input, const Output& output) const {
  if (input.numel() == 0) return;
  const std::int64_t n = input.size(-1);
  for_real(input.dtype(), [&]<class T>() {
    const T* x = input.data<T>();
    T* y = output.data<T>();
    for_each_item(input.numel() / n, n,
                  [=](std::int64_t row) { softmax_row(kind, x + row * n, y + row * n, n); });
  });
}

void CpuKernels::softmax_backward(Softmax kind, const Array& grad, const Array& result,
                                  const Output& output) const {
  if (grad.numel() == 0) return;
  const std::int64_t n = grad.size(-1);
  for_real(grad.dtype(), [&]<class T>() {
    const T* dy = grad.data<T>();
    const T* y = result.data<T>();
    T* dx = output.data<T>();
    for_each_item(grad.numel() / n, n, [=](std::int64_t row) {
      gradient_row(kind, dy + row * n, y + row * n, dx + row * n, n);
    });
  });
}

namespace {

template <class T>
T* data_or_null(const Array& array) {
  return array.defined() ? array.data<T>() : nullptr;
}

template <class T, class Term>
T row_mean(std::int64_t n, Term term) {
  return static_cast<T>(sum_in_lanes<T>(n, term) / static_cast<double>(n));
}

template <class T>
struct TwoTerms {
  T first;
  T second;
};

/// Adds terms(row, column) over `rows` rows from `top` on, to `n` columns from `left` on.
template <int rows, class T, class Terms>
void add_rows(std::int64_t top, std::int64_t left, std::int64_t n, T* firsts, T* seconds,
              const Terms& terms) {
#pragma omp simd
  for (std::int64_t i = 0; i < n; ++i) {
    T first = 0;
    T second = 0;
#pragma GCC unroll 4
    for (int row = 0; row < rows; ++row) {
      first += terms(top + row, left + i).first;
      second += terms(top + row, left + i).second;
    }
    firsts[i] += first;
    seconds[i] += second;
  }
}

/// Sums rows `top` to `end` in T, and adds that to `totals`, which is [2, n].
template <class T, class Terms>
void add_chunk(std::int64_t top, std::int64_t end, std::int64_t n, double* totals, Terms terms) {
  for (std::int64_t left = 0; left < n; left += column_block) {
    const std::int64_t width = std::min(column_block, n - left);
    std::array<T, 2 * column_block> both;
    std::fill_n(both.begin(), 2 * width, T{0});
    T* firsts = both.data();
    T* seconds = firsts + width;
    std::int64_t row = top;
    for (; row + 4 <= end; row += 4) add_rows<4>(row, left, width, firsts, seconds, terms);
    for (; row < end; ++row) add_rows<1>(row, left, width, firsts, seconds, terms);
    for (std::int64_t i = 0; i < width; ++i) totals[left + i] += firsts[i];
    for (std::int64_t i = 0; i < width; ++i) totals[n + left + i] += seconds[i];
  }
}

/// For each column, the sums of both terms(row, column), in one pass. Either output may be null.
/// Threads take bands of rows.
template <class T, class Terms>
void sum_over_rows(std::int64_t rows, std::int64_t n, std::array<T*, 2> outputs, Terms terms) {
  constexpr std::int64_t chunk =
      64;  // Rows that are added in T before their sum moves to a double.
  const std::int64_t band = std::max(grain_for(n), chunk);
  const std::int64_t bands = divide_up(rows, band);
  std::vector<double> partial(std::max<std::int64_t>(bands, 1) * 2 * n);
  for_each_item(bands, band * n, [=, sums = partial.data()](std::int64_t item) {
    const std::int64_t bottom = std::min((item + 1) * band, rows);
    for (std::int64_t top = item * band; top < bottom; top += chunk) {
      const std::int64_t end = std::min(top + chunk, bottom);
      add_chunk<T>(top, end, n, sums + item * 2 * n, terms);
    }
  });
  for (std::int64_t item = 1; item < bands; ++item) {
    for (std::int64_t i = 0; i < 2 * n; ++i) partial[i] += partial[item * 2 * n + i];
  }
  for (std::int64_t which = 0; which < 2; ++which) {
    if (outputs[which] != nullptr) std::copy_n(partial.begin() + which * n, n, outputs[which]);
  }
}

void layer_norm_rows(const Array& input, const Array& weight, const Array& bias, double eps,
                     bool centred, const Output& statistics, const Output& output) {
  const std::int64_t n = input.size(1);
  for_real(input.dtype(), [&]<class T>() {
    const T* inputs = input.data<T>();
    const T* w = data_or_null<T>(weight);
    const T* b = data_or_null<T>(bias);
    T* kept = statistics.data<T>();
    T* outputs = output.data<T>();
    for_each_item(input.size(0), n, [=](std::int64_t row) {
      const T* x = inputs + row * n;
      T* y = outputs + row * n;
      const T mean = centred ? row_mean<T>(n, [=](std::int64_t i) { return x[i]; }) : 0;
      const T variance =
          row_mean<T>(n, [=](std::int64_t i) { return (x[i] - mean) * (x[i] - mean); });
      const T scale = 1 / std::sqrt(variance + static_cast<T>(eps));
      kept[2 * row] = mean;
      kept[2 * row + 1] = scale;
      for (std::int64_t i = 0; i < n; ++i) y[i] = (x[i] - mean) * scale;
      for (std::int64_t i = 0; w != nullptr && i < n; ++i) y[i] *= w[i];
      for (std::int64_t i = 0; b != nullptr && i < n; ++i) y[i] += b[i];
    });
  });
}

void layer_norm_backward_rows(const Array& grad, const Array& input, const Array& weight,
                              const Array& statistics, bool centred, const Output& input_grad,
                              const Output& weight_grad, const Output& bias_grad) {
  const std::int64_t rows = input.size(0);
  const std::int64_t n = input.size(1);
  for_real(input.dtype(), [&]<class T>() {
    const T* dy = grad.data<T>();
    const T* x = input.data<T>();
    const T* w = data_or_null<T>(weight);
    const T* kept = statistics.data<T>();
    T* input_grads = input_grad.data<T>();
    const auto normalized = [=](std::int64_t row, std::int64_t i) {
      return (x[row * n + i] - kept[2 * row]) * kept[2 * row + 1];
    };
    for_each_item(rows, n, [=](std::int64_t row) {
      T* dx = input_grads + row * n;
      if (w == nullptr) std::copy_n(dy + row * n, n, dx);
      for (std::int64_t i = 0; w != nullptr && i < n; ++i) dx[i] = dy[row * n + i] * w[i];
      const T shift = centred ? row_mean<T>(n, [=](std::int64_t i) { return dx[i]; }) : 0;
      const T slope = row_mean<T>(n, [=](std::int64_t i) { return dx[i] * normalized(row, i); });
#pragma omp simd
      for (std::int64_t i = 0; i < n; ++i) {
        dx[i] = (dx[i] - shift - slope * normalized(row, i)) * kept[2 * row + 1];
      }
    });
    if (!weight_grad.defined() && !bias_grad.defined()) return;
    sum_over_rows<T>(rows, n, {data_or_null<T>(bias_grad), data_or_null<T>(weight_grad)},
                     [=](std::int64_t row, std::int64_t i) {
                       return TwoTerms<T>{dy[row * n + i], dy[row * n + i] * normalized(row, i)};
                     });
  });
}

}  // namespace

void CpuKernels::batch_norm_sums(const Array& x, const Array& centre, const Array& y,
                                 const Output& output) const {
  const std::int64_t rows = x.size(0);
  const std::int64_t n = x.size(1);
  for_real(x.dtype(), [&]<class T>() {
    const auto deviation = [=, xs = x.data<T>(), centres = centre.data<T>()](auto row, auto i) {
      return xs[row * n + i] - centres[i];
    };
    const auto sum_both = [&](auto factor) {
      sum_over_rows<T>(rows, n, {output.data<T>(), output.data<T>() + n}, [=](auto row, auto i) {
        return TwoTerms<T>{factor(row, i), factor(row, i) * deviation(row, i)};
      });
    };
    if (y.defined()) {
      sum_both([=, ys = y.data<T>()](auto row, auto i) { return ys[row * n + i]; });
    } else {
      sum_both(deviation);
    }
  });
}

void CpuKernels::batch_norm_affine(const Array& x, const Array& centre, const Array& scale,
                                   const Array& shift, const Array& y, const Array& y_scale,
                                   const Output& output) const {
  const std::int64_t n = x.size(1);
  for_real(x.dtype(), [&]<class T>() {
    const T* xs = x.data<T>();
    const T* centres = centre.data<T>();
    const T* scales = scale.data<T>();
    const T* shifts = shift.data<T>();
    const T* ys = data_or_null<T>(y);
    const T* y_scales = data_or_null<T>(y_scale);
    T* outputs = output.data<T>();
    for_each_item(x.size(0), n, [=](std::int64_t row) {
      T* out = outputs + row * n;
      const auto affine = [=](std::int64_t i) {
        return (xs[row * n + i] - centres[i]) * scales[i] + shifts[i];
      };
      if (ys == nullptr) {
#pragma omp simd
        for (std::int64_t i = 0; i < n; ++i) out[i] = affine(i);
        return;
      }
#pragma omp simd
      for (std::int64_t i = 0; i < n; ++i) out[i] = affine(i) + ys[row * n + i] * y_scales[i];
    });
  });
}

void offer_layer_norm(OpKernels& kernels) {
  kernels.layer_norm.offer([](const char* op, const LayerNormParams& params, const Array& input,
                              const Array& weight, const Array& bias) {
    Forward result{empty_beside(input, input.shape()), empty_beside(input, {input.size(0), 2})};
    launch(op, layer_norm_rows, input, weight, bias, params.eps, params.centred,
           Output(result.saved), Output(result.output));
    return result;
  });
  kernels.layer_norm_backward.offer([](const char* op, const LayerNormParams& params,
                                       const Array& grad, const Array& input, const Array& weight,
                                       const Array& statistics, const Output& weight_grad,
                                       const Output& bias_grad) {
    Array input_grad = empty_beside(input, input.shape());
    launch(op, layer_norm_backward_rows, grad, input, weight, statistics, params.centred,
           Output(input_grad), weight_grad, bias_grad);
    return input_grad;
  });
}

}  // namespace lockstep::detail::cpu
