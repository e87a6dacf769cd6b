// The default op kernels that no primitive can express: sort, prefix sum, scatter-reduce, nonzero
// and the FFT. Each is a plain loop on the host, so on another device it waits for the stream, and
// copies its operands to the host and its result back.
#include <algorithm>
#include <bit>
#include <complex>
#include <ranges>
#include <vector>

#ifdef LOCKSTEP_HAS_KISSFFT
#include <kissfft/kissfft.hh>
#endif

#include <lockstep/array/backend/op_kernels.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>

namespace lockstep::detail::composite {
namespace {

Array on_host(const Array& array) { return array.to(Device()).contiguous(); }

/// The number of rows along the last dimension.
std::int64_t row_count(const Array& array) { return array.shape().erased(array.dim() - 1).numel(); }

/// Integers in the order of the values, with -0 equal to 0, and NaN last.
template <class T>
std::int64_t sort_key(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    const auto size = std::bit_cast<std::int64_t>(std::abs(static_cast<double>(value)));
    return functor::is_nan(value) ? INT64_MAX : (value < 0 ? -size : size);
  }
}

/// A sort key, and its place in the row.
using KeyedPlace = std::pair<std::int64_t, std::int64_t>;

/// Fills the front of `keyed` with the first `count` elements of a row in that order. If they are
/// few, they are kept in a heap, and one comparison with its top rules out most of the others.
template <class T>
void sort_first(const T* row, Order order, std::int64_t count, std::span<KeyedPlace> keyed) {
  const bool ascends = order == Order::ascending;
  const auto keyed_place = [=](std::int64_t i) {
    return KeyedPlace(ascends ? sort_key(row[i]) : ~sort_key(row[i]), i);
  };
  const std::int64_t length = std::ssize(keyed);
  const std::span first = keyed.first(count);
  const bool are_few = count > 0 && count * 32 < length;
  for (std::int64_t i = 0; i < (are_few ? count : length); ++i) keyed[i] = keyed_place(i);
  if (!are_few) {
    std::ranges::nth_element(keyed, first.end());
    std::ranges::sort(first);
    return;
  }
  std::ranges::make_heap(first);
  T last = row[first.front().second];
  const auto stays_out = [&](T value) { return ascends ? value >= last : value <= last; };
  // Most blocks have nothing for the heap, which a loop with no branch finds out sooner.
  constexpr std::int64_t block = 32;
  for (std::int64_t begin = count; begin < length; begin += block) {
    const std::int64_t end = std::min(begin + block, length);
    int outside = 0;
    for (std::int64_t i = begin; i < end; ++i) outside += stays_out(row[i]) ? 1 : 0;
    if (outside == end - begin) continue;
    for (std::int64_t i = begin; i < end; ++i) {
      if (stays_out(row[i]) || keyed_place(i) > first.front()) continue;
      std::ranges::pop_heap(first);
      first.back() = keyed_place(i);
      std::ranges::push_heap(first);
      last = row[first.front().second];
    }
  }
  std::ranges::sort_heap(first);
}

template <class T>
T combined(Combine how, T held, T value) {
  if (how == Combine::product) return held * value;
  return how == Combine::max ? functor::Maximum::of(held, value)
                             : functor::Minimum::of(held, value);
}

}  // namespace

Array sort(const char* /*op*/, const Array& array, Order order, std::int64_t count) {
  const Array values = on_host(array);
  const std::int64_t length = values.size(-1);
  const Array result = Array::empty(values.shape().with(values.dim() - 1, count), Dtype::int64);
  std::vector<KeyedPlace> keyed(length);
  for_compute_dtype(values.dtype(), [&]<class T>() {
    for (std::int64_t row = 0; row < row_count(values); ++row) {
      sort_first(values.data<T>() + row * length, order, count, keyed);
      std::ranges::copy(std::span(keyed).first(count) | std::views::values,
                        result.data<std::int64_t>() + row * count);
    }
  });
  return result.to(array.device());
}

Array cumsum(const char* /*op*/, const Array& array) {
  const Array values = on_host(array);
  const std::int64_t length = values.size(-1);
  const Array result = Array::empty(values.shape(), values.dtype());
  for_compute_dtype(values.dtype(), [&]<class T>() {
    for (std::int64_t row = 0; row < row_count(values); ++row) {
      const T* terms = values.data<T>() + row * length;
      T* sums = result.data<T>() + row * length;
      std::conditional_t<std::is_integral_v<T>, T, double> total = 0;
      for (std::int64_t i = 0; i < length; ++i) sums[i] = static_cast<T>(total += terms[i]);
    }
  });
  return result.to(array.device());
}

Array scatter_reduce(const char* op, Combine how, const Array& input, const Array& index,
                     const Array& source) {
  const Array result = Array::empty(input.shape(), input.dtype());
  result.copy_(input);
  const Array places = on_host(index);
  const Array values = on_host(source);
  const std::int64_t size = result.size(-1);
  const std::int64_t length = values.size(-1);
  for_compute_dtype(values.dtype(), [&]<class T>() {
    for (std::int64_t row = 0; row < row_count(values); ++row) {
      const std::int64_t* row_places = places.data<std::int64_t>() + row * length;
      const T* row_values = values.data<T>() + row * length;
      T* held = result.data<T>() + row * size;
      for (std::int64_t i = 0; i < length; ++i) {
        const std::int64_t place = row_places[i];
        if (place < 0 || place >= size) {
          fail("{}: index {} is out of range for a dimension of size {}", op, place, size);
        }
        held[place] = combined(how, held[place], row_values[i]);
      }
    }
  });
  return result.to(input.device());
}

Array nonzero(const char* /*op*/, const Array& array) {
  const Array flags = on_host(array);
  const Shape shape = flags.shape();
  const bool* is_set = flags.data<bool>();
  const std::int64_t count = std::count(is_set, is_set + flags.numel(), true);
  const Array result = Array::empty({count, flags.dim()}, Dtype::int64);
  auto* next = result.data<std::int64_t>();
  for (std::int64_t element = 0; element < flags.numel(); ++element) {
    if (!is_set[element]) continue;
    for (std::int64_t dim = flags.dim() - 1, rest = element; dim >= 0; rest /= shape[dim--]) {
      next[dim] = rest % shape[dim];
    }
    next += flags.dim();
  }
  return result.to(array.device());
}

#ifdef LOCKSTEP_HAS_KISSFFT

/// Returns the end of what it has written.
template <class T>
T* store_spectrum(const FftParams& params, const std::vector<std::complex<double>>& spectrum,
                  T* out) {
  for (std::int64_t i = 0; i < params.kept; ++i) {
    const std::complex<double> value =
        params.is_output_real ? spectrum[i] : spectrum[i] * params.factor(i);
    *out++ = static_cast<T>(value.real());
    if (!params.is_output_real) *out++ = static_cast<T>(value.imag());
  }
  return out;
}

/// KISS FFT is a mixed-radix Cooley-Tukey transform. It is scalar, so float64 costs no more.
Array fft(const char* /*op*/, const FftParams& params, const Array& array) {
  const Array pairs = params.is_input_real ? array.unsqueeze(-1) : array;
  const Array values = on_host(pairs.transpose(params.dim, -2));
  const std::int64_t parts = params.is_output_real ? 1 : 2;
  const Array result =
      Array::empty(with_matrix(batch_of(values.shape()), params.kept, parts), values.dtype());
  const kissfft<double> plan(params.length, params.direction == Direction::inverse);
  std::vector<std::complex<double>> signal(params.length);
  std::vector<std::complex<double>> spectrum(params.length);
  for_real(values.dtype(), [&]<class T>() {
    const T* in = values.data<T>();
    for (T *out = result.data<T>(), *const end = out + result.numel(); out < end;) {
      for (std::int64_t i = 0, given = values.size(-2); i < given; ++i) {
        signal[i] = *in++;
        if (!params.is_input_real) signal[i].imag(*in++);
        if (params.is_output_real) signal[i] *= params.factor(i);
      }
      plan.transform(signal.data(), spectrum.data());
      out = store_spectrum(params, spectrum, out);
    }
  });
  const Array moved = result.to(array.device()).transpose(params.dim, -2);
  return params.is_output_real ? moved.select(-1, 0) : moved;
}

#else

Array fft(const char* op, const FftParams& /*params*/, const Array& /*array*/) {
  fail("{}: Lockstep was built without KISS FFT. Install it (libkissfft-dev), and build again", op);
}

#endif

}  // namespace lockstep::detail::composite
