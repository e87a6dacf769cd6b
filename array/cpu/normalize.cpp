// Layer normalisation works along rows, and batch normalisation along columns.
#include <cmath>
#include <vector>

#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>
#include <lockstep/array/geometry.h>

namespace lockstep::detail::cpu {
namespace {

template <class T>
T* data_or_null(const Array& array) {
  return array.defined() ? array.data<T>() : nullptr;
}

template <class T, class Term>
T row_mean(std::int64_t n, Term term) {
  return static_cast<T>(sum_in_lanes<T>(n, term) / static_cast<double>(n));
}

/// out[column] = the sum of term(row, column). Threads take bands of rows.
template <class T, class Term>
void sum_over_rows(std::int64_t rows, std::int64_t n, T* out, Term term) {
  const std::int64_t band = std::max<std::int64_t>(grain_for(n), 64);
  const std::int64_t bands = divide_up(rows, band);
  std::vector<double> partial(bands * n);
  for_each_item(bands, band * n, [=, sums = partial.data()](std::int64_t item) {
    const std::int64_t top = item * band;
    for (std::int64_t left = 0; left < n; left += column_block) {
      const std::int64_t width = std::min(column_block, n - left);
      const auto totals = sum_columns<T>(
          std::min(band, rows - top), width,
          [=](std::int64_t row, std::int64_t column) { return term(top + row, left + column); });
      std::copy_n(totals.begin(), width, sums + item * n + left);
    }
  });
  for (std::int64_t column = 0; column < n; ++column) {
    double total = 0;
    for (std::int64_t item = 0; item < bands; ++item) total += partial[item * n + column];
    out[column] = static_cast<T>(total);
  }
}

}  // namespace

void CpuKernels::normalize_rows(const Array& input, const Array& weight, const Array& bias,
                                double eps, bool centred, const Output& moments,
                                const Output& output) const {
  const std::int64_t n = input.size(1);
  for_real(input.dtype(), [&]<class T>() {
    const T* inputs = input.data<T>();
    const T* w = data_or_null<T>(weight);
    const T* b = data_or_null<T>(bias);
    T* kept = moments.data<T>();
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

void CpuKernels::normalize_rows_gradient(const Array& grad, const Array& input, const Array& weight,
                                         const Array& moments, bool centred,
                                         const Output& input_grad, const Output& weight_grad,
                                         const Output& bias_grad) const {
  const std::int64_t rows = input.size(0);
  const std::int64_t n = input.size(1);
  for_real(input.dtype(), [&]<class T>() {
    const T* dy = grad.data<T>();
    const T* x = input.data<T>();
    const T* w = data_or_null<T>(weight);
    const T* kept = moments.data<T>();
    T* input_grads = input_grad.data<T>();
    const auto normalized = [=](std::int64_t row, std::int64_t i) {
      return (x[row * n + i] - kept[2 * row]) * kept[2 * row + 1];
    };
    for_each_item(rows, n, [=](std::int64_t row) {
      T* dx = input_grads + row * n;
      std::copy_n(dy + row * n, n, dx);
      for (std::int64_t i = 0; w != nullptr && i < n; ++i) dx[i] *= w[i];
      const T shift = centred ? row_mean<T>(n, [=](std::int64_t i) { return dx[i]; }) : 0;
      const T slope = row_mean<T>(n, [=](std::int64_t i) { return dx[i] * normalized(row, i); });
#pragma omp simd
      for (std::int64_t i = 0; i < n; ++i) {
        dx[i] = (dx[i] - shift - slope * normalized(row, i)) * kept[2 * row + 1];
      }
    });
    if (weight_grad.defined()) {
      sum_over_rows(rows, n, weight_grad.data<T>(), [=](std::int64_t row, std::int64_t i) {
        return dy[row * n + i] * normalized(row, i);
      });
    }
    if (bias_grad.defined()) {
      sum_over_rows(rows, n, bias_grad.data<T>(),
                    [=](std::int64_t row, std::int64_t i) { return dy[row * n + i]; });
    }
  });
}

void CpuKernels::column_moments(const Array& x, const Array& centre, const Array& y,
                                const Output& output) const {
  const std::int64_t rows = x.size(0);
  const std::int64_t n = x.size(1);
  for_real(x.dtype(), [&]<class T>() {
    const auto deviation = [=, xs = x.data<T>(), centres = centre.data<T>()](auto row, auto i) {
      return xs[row * n + i] - centres[i];
    };
    const auto sum_both = [&](auto factor) {
      sum_over_rows(rows, n, output.data<T>(), factor);
      sum_over_rows(rows, n, output.data<T>() + n,
                    [=](auto row, auto i) { return factor(row, i) * deviation(row, i); });
    };
    if (y.defined()) {
      sum_both([=, ys = y.data<T>()](auto row, auto i) { return ys[row * n + i]; });
    } else {
      sum_both(deviation);
    }
  });
}

void CpuKernels::column_affine(const Array& x, const Array& centre, const Array& scale,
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
#pragma omp simd
      for (std::int64_t i = 0; i < n; ++i) {
        out[i] = (xs[row * n + i] - centres[i]) * scales[i] + shifts[i];
      }
      if (ys == nullptr) return;
#pragma omp simd
      for (std::int64_t i = 0; i < n; ++i) out[i] += ys[row * n + i] * y_scales[i];
    });
  });
}

}  // namespace lockstep::detail::cpu
