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

/// With few columns, the rows are cut into bands too, so that threads can share them.
template <class T, class Stored, class Term, class Finish>
void sum_across_rows(Reduction<Stored> r, Term term, Finish finish) {
  const std::int64_t blocks = divide_up(r.inner, column_block);
  const std::int64_t widest = std::min(r.inner, column_block);
  const std::int64_t bands =
      std::clamp<std::int64_t>(std::min(16 / std::max<std::int64_t>(r.outer * blocks, 1),
                                        r.length * widest / grain_elements),
                               1, 16);
  const std::int64_t band = divide_up(r.length, bands);
  const std::int64_t results = r.outer * r.inner;
  std::vector<Total<T>> partial(bands > 1 ? bands * results : 0);
  for_each_item(
      bands * r.outer * blocks, band * widest, [=, sums = partial.data()](std::int64_t item) {
        const std::int64_t top = item / (r.outer * blocks) * band;
        const std::int64_t matrix = item / blocks % r.outer;
        const std::int64_t first = item % blocks * column_block;
        const std::int64_t width = std::min(column_block, r.inner - first);
        const Stored* values = r.in + (matrix * r.length + top) * r.inner + first;
        const std::int64_t first_result = matrix * r.inner + first;
        const auto totals = sum_columns<T>(
            std::min(band, r.length - top), width, [=](std::int64_t row, std::int64_t column) {
              return term(static_cast<T>(values[row * r.inner + column]), first_result + column);
            });
        if (bands > 1) {
          std::copy_n(totals.begin(), width, sums + top / band * results + first_result);
        } else {
          for (std::int64_t column = 0; column < width; ++column)
            finish(first_result + column, totals[column]);
        }
      });
  for (std::int64_t result = 0; bands > 1 && result < results; ++result) {
    Total<T> total = 0;
    for (std::int64_t each = 0; each < bands; ++each) total += partial[each * results + result];
    finish(result, total);
  }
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

/// The extreme so far of each of some sequences, and its place. A tie goes to the first element,
/// and NaN propagates, as in PyTorch.
template <class Stored, class Beats, std::int64_t width>
struct Leaders {
  using T = ComputeType<Stored>;
  using Place = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

  static bool displaces(T value, T held) {
    return Beats()(value, held) || (functor::is_nan(value) && !functor::is_nan(held));
  }

  /// The leaders of `count` columns. The rows lie `pitch` apart, and their number must fit a Place.
  Leaders(const Stored* first, std::int64_t rows, std::int64_t count, std::int64_t pitch) {
    for (std::int64_t i = 0; i < count; ++i) values[i] = first[i];
    std::fill_n(places.begin(), count, 0);
    for (Place row = 1; row < rows; ++row) {
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) {
        const T value = first[row * pitch + i];
        const T held = values[i];
        const Place held_place = places[i];
        const bool wins = displaces(value, held);
        values[i] = wins ? value : held;
        places[i] = wins ? row : held_place;
      }
    }
  }

  std::array<T, width> values;
  std::array<Place, width> places;
};

template <class T>
struct Best {
  T value;
  std::int64_t place;
};

/// Lanes take every 32nd element of a row. They start afresh before their places could overflow.
template <class Beats, class Stored>
auto best_of_row(const Stored* row, std::int64_t length) {
  constexpr std::int64_t lanes = 32;
  using Lanes = Leaders<Stored, Beats, lanes>;
  Best<typename Lanes::T> best{row[0], 0};
  std::int64_t done = 0;
  while (length - done >= 4 * lanes) {
    const std::int64_t steps = std::min<std::int64_t>((length - done) / lanes, INT32_MAX);
    const Lanes leaders(row + done, steps, lanes, lanes);
    for (std::int64_t lane = 0; lane < lanes; ++lane) {
      const Best<typename Lanes::T> next{leaders.values[lane],
                                         done + leaders.places[lane] * lanes + lane};
      if (next.place < best.place ? !Lanes::displaces(best.value, next.value)
                                  : Lanes::displaces(next.value, best.value))
        best = next;
    }
    done += steps * lanes;
  }
  for (; done < length; ++done) {
    if (Lanes::displaces(row[done], best.value)) best = {row[done], done};
  }
  return best;
}

template <class Beats, class Stored>
void find_best(Reduction<Stored> r, bool wants_index, const Output& output) {
  using Columns = Leaders<Stored, Beats, column_block>;
  using T = typename Columns::T;
  const auto finish = [=, out = output.data()](std::int64_t result, Best<T> best) {
    if (wants_index) {
      static_cast<std::int64_t*>(out)[result] = best.place;
    } else {
      static_cast<T*>(out)[result] = best.value;
    }
  };
  if (r.inner == 1 && !wants_index) {
    return for_each_item(r.outer, r.length, [=](std::int64_t row) {
      const auto value = [first = r.in + row * r.length](std::int64_t i) -> T { return first[i]; };
      const auto better = [](T held, T next) {
        return (int{Beats()(next, held)} | int{functor::is_nan(next)}) != 0 ? next : held;
      };
      finish(row, {fold_in_lanes(r.length, value(0), better, value)});
    });
  }
  if (r.inner == 1) {
    return for_each_item(r.outer, r.length, [=](std::int64_t row) {
      finish(row, best_of_row<Beats>(r.in + row * r.length, r.length));
    });
  }
  const std::int64_t blocks = divide_up(r.inner, column_block);
  for_each_item(
      r.outer * blocks, r.length * std::min(r.inner, column_block), [=](std::int64_t item) {
        const std::int64_t first = item % blocks * column_block;
        const std::int64_t width = std::min(column_block, r.inner - first);
        std::array<Best<T>, column_block> best;
        for (std::int64_t top = 0; top < r.length; top += INT32_MAX) {
          const Columns leaders(r.in + (item / blocks * r.length + top) * r.inner + first,
                                std::min<std::int64_t>(r.length - top, INT32_MAX), width, r.inner);
          for (std::int64_t i = 0; i < width; ++i) {
            if (top == 0 || Columns::displaces(leaders.values[i], best[i].value))
              best[i] = {leaders.values[i], top + leaders.places[i]};
          }
        }
        for (std::int64_t i = 0; i < width; ++i)
          finish(item / blocks * r.inner + first + i, best[i]);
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
        return find_best<std::greater<>>(r, kind == Reduce::argmax, output);
      case Reduce::min:
      case Reduce::argmin:
        return find_best<std::less<>>(r, kind == Reduce::argmin, output);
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
