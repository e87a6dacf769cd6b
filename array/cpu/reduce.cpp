// Reductions of [outer, length, inner]. Sums are blocked, so that they vectorise, stay accurate,
// and have an order that the shape alone fixes.
#include <cmath>
#include <vector>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

/// Elements are converted one by one as they are read, so a narrow dtype needs no wide copy.
template <class Stored>
struct Reduction {
  const Stored* in;
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;
};

/// Long rows are cut into pieces, so that even one row is shared among threads.
template <class T, class Stored, class Term, class Finish>
void sum_rows(Reduction<Stored> r, Term term, Finish finish) {
  const std::int64_t pieces = std::max<std::int64_t>(divide_up(r.length, grain_elements), 1);
  std::vector<Total<T>> partial(r.outer * pieces);
  for_each_item(r.outer * pieces, r.length / pieces, [=, sums = partial.data()](std::int64_t item) {
    const std::int64_t row = item / pieces;
    const std::int64_t first = item % pieces * grain_elements;
    const Stored* values = r.in + row * r.length + first;
    sums[item] = sum_in_lanes<T>(std::min(grain_elements, r.length - first), [=](std::int64_t i) {
      return term(static_cast<T>(values[i]), row);
    });
  });
  for (std::int64_t row = 0; row < r.outer; ++row) {
    Total<T> total = 0;
    for (std::int64_t piece = 0; piece < pieces; ++piece) total += partial[row * pieces + piece];
    finish(row, total);
  }
}

template <class T, class Stored, class Term, class Finish>
void sum_across_rows(Reduction<Stored> r, Term term, Finish finish) {
  const std::int64_t blocks = divide_up(r.inner, column_block);
  for_each_item(
      r.outer * blocks, r.length * std::min(r.inner, column_block), [=](std::int64_t item) {
        const std::int64_t matrix = item / blocks;
        const std::int64_t first = item % blocks * column_block;
        const std::int64_t width = std::min(column_block, r.inner - first);
        const Stored* values = r.in + matrix * r.length * r.inner + first;
        const std::int64_t first_result = matrix * r.inner + first;
        const auto totals =
            sum_columns<T>(r.length, width, [=](std::int64_t row, std::int64_t column) {
              return term(static_cast<T>(values[row * r.inner + column]), first_result + column);
            });
        for (std::int64_t column = 0; column < width; ++column) {
          finish(first_result + column, totals[column]);
        }
      });
}

/// For each result's index, calls finish(result, the sum of term(x, result)), where x is each
/// of that result's elements as a T.
template <class T, class Stored, class Term, class Finish>
void sum_terms(Reduction<Stored> r, Term term, Finish finish) {
  if (r.inner == 1) {
    sum_rows<T>(r, term, finish);
  } else {
    sum_across_rows<T>(r, term, finish);
  }
}

template <class T, class Stored>
void sum_values(Reduction<Stored> r, T* out) {
  sum_terms<T>(
      r, [](T x, std::int64_t /*result*/) { return x; },
      [=](std::int64_t result, Total<T> total) { out[result] = static_cast<T>(total); });
}

/// This averages the distances from the first element, so the mean of equal values is that value.
template <class Stored>
void find_means(Reduction<Stored> r, double* means) {
  for (std::int64_t result = 0; result < r.outer * r.inner; ++result) {
    means[result] = r.in[result / r.inner * r.length * r.inner + result % r.inner];
  }
  sum_terms<double>(
      r, [=](double x, std::int64_t result) { return x - means[result]; },
      [=](std::int64_t result, double total) {
        means[result] += total / static_cast<double>(r.length);
      });
}

/// Sums the squares of the distances from the mean, or else from 0. Until a sum is finished, its
/// place in `out` holds that centre.
template <class Stored>
void sum_squares(Reduction<Stored> r, bool from_mean, double* out) {
  if (from_mean && r.length > 0) {
    find_means(r, out);
  } else {
    std::fill_n(out, r.outer * r.inner, 0.0);
  }
  sum_terms<double>(
      r, [=](double x, std::int64_t result) { return (x - out[result]) * (x - out[result]); },
      [=](std::int64_t result, double total) { out[result] = total; });
}

/// A tie goes to the first element, and NaN propagates, as in PyTorch.
template <class Stored, class Beats>
void find_best(Reduction<Stored> r, bool wants_index, const Output& output, Beats beats) {
  using T = ComputeType<Stored>;
  void* out = output.data();
  for_each_item(r.outer * r.inner, r.length, [=](std::int64_t item) {
    const Stored* values = r.in + item / r.inner * r.length * r.inner + item % r.inner;
    T best = values[0];
    std::int64_t place = 0;
    for (std::int64_t i = 1; i < r.length && !functor::is_nan(best); ++i) {
      const T value = values[i * r.inner];
      if (beats(value, best) || functor::is_nan(value)) {
        best = value;
        place = i;
      }
    }
    if (wants_index) {
      static_cast<std::int64_t*>(out)[item] = place;
    } else {
      static_cast<T*>(out)[item] = best;
    }
  });
}

void add_squares(const Array& values, const Output& total) {
  for_real(values.dtype(), [&]<class T>() {
    const Reduction<T> r{values.data<T>(), 1, values.numel(), 1};
    double squares = 0;
    sum_rows<T>(
        r, [](T x, std::int64_t /*row*/) { return x * x; },
        [&](std::int64_t /*row*/, double sum) { squares = sum; });
    // Squaring in T is faster, and overflows only for values that are seldom seen.
    if (std::isinf(squares)) sum_squares(r, false, &squares);
    *total.data<double>() += squares;
  });
}

}  // namespace

void CpuKernels::reduce(Reduce kind, const Array& input, const Output& output) const {
  for_dtype(input.dtype(), [&]<class Stored>() {
    const Reduction<Stored> r{input.data<Stored>(), input.size(0), input.size(1), input.size(2)};
    switch (kind) {
      case Reduce::sum:
        return sum_values(r, output.data<ComputeType<Stored>>());
      case Reduce::sum_of_squares:
      case Reduce::squared_deviations:
        if constexpr (!std::is_integral_v<Stored>) {
          sum_squares(r, kind == Reduce::squared_deviations, output.data<double>());
        }
        return;
      case Reduce::max:
      case Reduce::argmax:
        return find_best(r, kind == Reduce::argmax, output, std::greater());
      case Reduce::min:
      case Reduce::argmin:
        return find_best(r, kind == Reduce::argmin, output, std::less());
    }
  });
}

void offer_sum_of_squares(OpKernels& kernels) {
  kernels.add_sum_of_squares.offer([](const char* op, const Array& values, const Output& total) {
    if (compute_dtype(values.dtype()) != values.dtype()) return false;
    launch(op, add_squares, values, total);
    return true;
  });
}

}  // namespace lockstep::detail::cpu
