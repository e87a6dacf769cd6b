#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/array/dispatch.h>
#include <lockstep/comm/combine.h>

namespace lockstep::detail {
namespace {

/// Partial results stay in the first-level cache, so memory is read once and written once.
constexpr std::int64_t block_size = 512;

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

template <class T, class Rule>
void combine_block(std::span<const Term> terms, std::span<std::byte* const> outputs,
                   std::int64_t begin, std::int64_t count, Rule rule) {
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
      for (std::int64_t begin = 0; begin < count; begin += block_size) {
        combine_block<T>(terms, outputs, begin, std::min(block_size, count - begin), rule);
      }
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
