// Softmax along rows, and the gradient of cross-entropy.
#include <cmath>
#include <limits>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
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

void cross_entropy_gradient(const Array& grad, const Array& log_probabilities, const Array& labels,
                            const Output& output) {
  const std::int64_t n = output.size(-1);
  for_real(grad.dtype(), [&]<class T>() {
    for_each_item(grad.numel(), n,
                  [n, factors = grad.data<T>(), scores = log_probabilities.data<T>(),
                   label = labels.data<std::int64_t>(), out = output.data<T>()](std::int64_t row) {
                    const T factor = factors[row];
#pragma omp simd
                    for (std::int64_t i = row * n; i < (row + 1) * n; ++i)
                      out[i] = math::exp_to_zero(scores[i]) * factor;
                    // On a stream, the error that forward found in a label may not have been
                    // reported yet.
                    if (label[row] >= 0 && label[row] < n) out[row * n + label[row]] -= factor;
                  });
  });
}

}  // namespace

/// One pass, where the composite takes four.
void offer_cross_entropy(OpKernels& kernels) {
  kernels.cross_entropy_backward.offer([](const char* op, const Array& grad, const Array& scores,
                                          const Array& /*normalizers*/, const Array& labels) {
    const Output result(empty_beside(scores, scores.shape()));
    launch(op, cross_entropy_gradient, grad.contiguous(), scores.contiguous(), labels.contiguous(),
           result);
    return Array(result);
  });
}

}  // namespace lockstep::detail::cpu
