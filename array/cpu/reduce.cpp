#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>
#include <lockstep/array/geometry.h>

namespace lockstep::detail::cpu {
namespace {

template <class T>
struct Reduction {
  const T* in;
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;
};

/// Calls finish(row, the sum of term(x) over it). Long rows are cut into pieces, so that even one
/// row is shared among threads.
template <class T, class Term, class Finish>
void sum_rows(Reduction<T> r, Term term, Finish finish) {
  const std::int64_t pieces = std::max<std::int64_t>(divide_up(r.length, grain_elements), 1);
  std::vector<Total<T>> partial(r.outer * pieces);
  for_each_item(r.outer * pieces, r.length / pieces, [=, sums = partial.data()](std::int64_t item) {
    const std::int64_t first = item % pieces * grain_elements;
    const T* values = r.in + item / pieces * r.length + first;
    sums[item] = sum_in_lanes<T>(std::min(grain_elements, r.length - first),
                                 [=](std::int64_t i) { return term(values[i]); });
  });
  for (std::int64_t row = 0; row < r.outer; ++row) {
    Total<T> total = 0;
    for (std::int64_t piece = 0; piece < pieces; ++piece) total += partial[row * pieces + piece];
    finish(row, total);
  }
}

template <class T>
void sum_across_rows(Reduction<T> r, T* out) {
  const std::int64_t blocks = divide_up(r.inner, column_block);
  for_each_item(
      r.outer * blocks, r.length * std::min(r.inner, column_block), [=](std::int64_t item) {
        const std::int64_t matrix = item / blocks;
        const std::int64_t first = item % blocks * column_block;
        const std::int64_t width = std::min(column_block, r.inner - first);
        const T* values = r.in + matrix * r.length * r.inner + first;
        const auto totals = sum_columns<T>(
            r.length, width,
            [=](std::int64_t row, std::int64_t column) { return values[row * r.inner + column]; });
        for (std::int64_t column = 0; column < width; ++column) {
          out[matrix * r.inner + first + column] = static_cast<T>(totals[column]);
        }
      });
}

/// The first of equals wins, and NaN beats every number.
template <class T, class Beats>
void find_best(Reduction<T> r, bool wants_place, const Output& output, Beats beats) {
  void* out = output.data();
  for_each_item(r.outer * r.inner, r.length, [=](std::int64_t item) {
    const T* values = r.in + item / r.inner * r.length * r.inner + item % r.inner;
    T best = values[0];
    std::int64_t place = 0;
    for (std::int64_t i = 1; i < r.length && !functor::is_nan(best); ++i) {
      const T value = values[i * r.inner];
      if (beats(value, best) || functor::is_nan(value)) {
        best = value;
        place = i;
      }
    }
    if (wants_place) {
      static_cast<std::int64_t*>(out)[item] = place;
    } else {
      static_cast<T*>(out)[item] = best;
    }
  });
}

}  // namespace

void CpuKernels::reduce(Reduce kind, const Array& input, const Output& output) const {
  for_compute_dtype(input.dtype(), [&]<class T>() {
    const Reduction<T> r{input.data<T>(), input.size(0), input.size(1), input.size(2)};
    switch (kind) {
      case Reduce::sum:
        if (r.inner != 1) return sum_across_rows(r, output.data<T>());
        return sum_rows(r, std::identity(), [out = output.data<T>()](auto row, Total<T> total) {
          out[row] = static_cast<T>(total);
        });
      case Reduce::max:
      case Reduce::argmax:
        return find_best(r, kind == Reduce::argmax, output, std::greater());
      case Reduce::min:
      case Reduce::argmin:
        return find_best(r, kind == Reduce::argmin, output, std::less());
    }
  });
}

void CpuKernels::add_sum_of_squares(const Array& values, const Output& total) const {
  for_real(values.dtype(), [&]<class T>() {
    sum_rows(
        Reduction<T>{values.data<T>(), 1, values.numel(), 1}, [](T x) { return x * x; },
        [&](std::int64_t /*row*/, double sum) { *total.data<double>() += sum; });
  });
}

}  // namespace lockstep::detail::cpu
