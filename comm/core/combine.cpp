#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/comm/core/combine.h>

namespace lockstep::detail {
namespace {

/// Partial results stay in registers, so memory is read once and written once.
constexpr std::int64_t block_size = 64;
using WholeBlock = std::integral_constant<std::int64_t, block_size>;

/// Most terms are in another core's cache, and the hardware prefetcher asks for them too late.
template <class T>
void prefetch_block(std::span<const Term> terms, std::int64_t begin) {
  constexpr std::size_t cache_line = 64;
  for (const Term& term : terms) {
    const std::byte* block = term.values + (begin * sizeof(T));
    for (std::size_t i = 0; i < block_size * sizeof(T); i += cache_line)
      __builtin_prefetch(block + i);
  }
}

template <class T>
using Widened = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <class T>
bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(value);
  return false;
}

// A rule says how a reduction starts from its first value, takes in another, and ends.

template <class Real>
struct ScaledSum {
  Real divisor;

  static Real start(Real value, Real scale) { return scale * value; }
  static Real add(Real sum, Real value, Real scale) { return sum + (scale * value); }
  bool needs_finish() const { return divisor != 1; }
  Real finish(Real sum) const { return sum / divisor; }
};

template <class T>
struct Unscaled {
  static T start(T value, T /*scale*/) { return value; }
  static bool needs_finish() { return false; }
  static T finish(T result) { return result; }
};

template <class Integer>
struct WrappingSum : Unscaled<Integer> {
  static Integer add(Integer sum, Integer value, Integer /*scale*/) {
    using Unsigned = std::make_unsigned_t<Integer>;
    return static_cast<Integer>(static_cast<Unsigned>(sum) + static_cast<Unsigned>(value));
  }
};

template <class T>
struct Minimum : Unscaled<T> {
  static T add(T least, T value, T /*scale*/) {
    return value < least || is_nan(value) ? value : least;
  }
};

template <class T>
struct Maximum : Unscaled<T> {
  static T add(T most, T value, T /*scale*/) {
    return value > most || is_nan(value) ? value : most;
  }
};

template <class T, class Count, class Rule>
void combine_block(std::span<const Term> terms, std::span<std::byte* const> outputs,
                   std::int64_t begin, Count count, Rule rule) {
  std::array<Widened<T>, block_size> block;
  bool started = false;
  for (const Term& term : terms) {
    if (term.scale == 0) continue;
    const T* values = reinterpret_cast<const T*>(term.values) + begin;
    const auto scale = static_cast<Widened<T>>(term.scale);
    if (started) {
      for (std::int64_t i = 0; i < count; ++i) block[i] = rule.add(block[i], values[i], scale);
    } else {
      for (std::int64_t i = 0; i < count; ++i) block[i] = rule.start(values[i], scale);
    }
    started = true;
  }
  if (!started) block.fill(0);
  if (rule.needs_finish()) {
    for (std::int64_t i = 0; i < count; ++i) block[i] = rule.finish(block[i]);
  }
  for (std::byte* output : outputs) {
    T* results = reinterpret_cast<T*>(output) + begin;
    for (std::int64_t i = 0; i < count; ++i) results[i] = static_cast<T>(block[i]);
  }
}

template <class T>
void combine_as(std::span<const Term> terms, std::span<std::byte* const> outputs,
                std::int64_t count, Formula formula) {
  const auto follow = [&](auto rule) {
    cpu::vectorized([=] {
      constexpr std::int64_t ahead = 8 * block_size;
      std::int64_t begin = 0;
      for (; begin + block_size <= count; begin += block_size) {
        if (begin + ahead + block_size <= count) prefetch_block<T>(terms, begin + ahead);
        combine_block<T>(terms, outputs, begin, WholeBlock(), rule);
      }
      if (begin < count) combine_block<T>(terms, outputs, begin, count - begin, rule);
    });
  };
  if (formula.op == ReduceOp::min) {
    follow(Minimum<Widened<T>>{});
  } else if (formula.op == ReduceOp::max) {
    follow(Maximum<Widened<T>>{});
  } else if constexpr (std::is_integral_v<T>) {
    follow(WrappingSum<T>{});
  } else {
    follow(ScaledSum<Widened<T>>{static_cast<Widened<T>>(formula.divisor)});
  }
}

}  // namespace

void combine(std::span<const Term> terms, std::span<std::byte* const> outputs, std::int64_t count,
             Formula formula) {
  const bool changes_nothing = terms.size() == 1 && outputs.size() == 1 &&
                               terms[0].values == outputs[0] && terms[0].scale == 1 &&
                               formula.divisor == 1;
  if (changes_nothing) return;
  for_dtype(formula.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<T, bool>) {
      if (formula.op == ReduceOp::sum) formula.op = ReduceOp::max;
      combine_as<std::uint8_t>(terms, outputs, count, formula);
    } else {
      combine_as<T>(terms, outputs, count, formula);
    }
  });
}

}  // namespace lockstep::detail
