// Layer norm, which reduces along rows, and batch norm, which reduces along columns.
#include <cmath>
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
      if (w != nullptr && b != nullptr) {
#pragma omp simd
        for (std::int64_t i = 0; i < n; ++i) y[i] = (x[i] - mean) * scale * w[i] + b[i];
        return;
      }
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

/// Takes several short rows of a matrix as one long row, whose loop costs less for each element.
struct Folding {
  explicit Folding(const Array& matrix) : rows(matrix.size(0)), width(matrix.size(1)) {
    for (; rows % 2 == 0 && rows >= 128 && 2 * width <= column_block; rows /= 2, width *= 2)
      copies *= 2;
  }

  /// A vector with a value for each column, for the long rows.
  Array repeated(const Array& vector) const {
    if (copies == 1) return vector;
    Output result(Array::empty({copies, vector.numel()}, vector.dtype()));
    CpuKernels().copy(vector.expand(result.shape()), result);
    return result;
  }

  std::int64_t rows;
  std::int64_t width;
  std::int64_t copies = 1;
};

}  // namespace

void CpuKernels::batch_norm_sums(const Array& x, const Array& centre, const Array& y,
                                 const Output& output) const {
  const Folding folding(x);
  const std::int64_t n = folding.width;
  const Array centres = folding.repeated(centre);
  const Output sums = folding.copies == 1
                          ? output
                          : Output(Array::empty({2, folding.copies, x.size(1)}, x.dtype()));
  for_real(x.dtype(), [&]<class T>() {
    const auto deviation = [=, xs = x.data<T>(), from = centres.data<T>()](auto row, auto i) {
      return xs[row * n + i] - from[i];
    };
    const auto sum_both = [&](auto factor) {
      sum_over_rows<T>(folding.rows, n, {sums.data<T>(), sums.data<T>() + n},
                       [=](auto row, auto i) {
                         return TwoTerms<T>{factor(row, i), factor(row, i) * deviation(row, i)};
                       });
    };
    if (y.defined()) {
      sum_both([=, ys = y.data<T>()](auto row, auto i) { return ys[row * n + i]; });
    } else {
      sum_both(deviation);
    }
  });
  if (folding.copies > 1) reduce(Reduce::sum, sums, output);
}

void CpuKernels::batch_norm_affine(const Array& x, const Array& centre, const Array& scale,
                                   const Array& shift, const Array& y, const Array& y_scale,
                                   const Output& output) const {
  const Folding folding(x);
  const std::int64_t n = folding.width;
  const std::array vectors{folding.repeated(centre), folding.repeated(scale),
                           folding.repeated(shift),
                           y.defined() ? folding.repeated(y_scale) : Array()};
  for_real(x.dtype(), [&]<class T>() {
    const T* xs = x.data<T>();
    const T* centres = vectors[0].data<T>();
    const T* scales = vectors[1].data<T>();
    const T* shifts = vectors[2].data<T>();
    const T* ys = data_or_null<T>(y);
    const T* y_scales = data_or_null<T>(vectors[3]);
    T* outputs = output.data<T>();
    for_each_item(folding.rows, n, [=](std::int64_t row) {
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
