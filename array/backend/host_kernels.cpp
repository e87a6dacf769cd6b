// The default op kernels that no primitive can express: sort, prefix sum, scatter-reduce, nonzero
// and the FFT. Each is a plain loop on the host, so on another device it waits for the stream, and
// copies its operands to the host and its result back.
#include <algorithm>
#include <complex>
#include <numeric>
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
  std::vector<std::int64_t> places(length);
  for_compute_dtype(values.dtype(), [&]<class T>() {
    const auto is_less = [](T a, T b) {
      return a < b || (functor::is_nan(b) && !functor::is_nan(a));
    };
    for (std::int64_t row = 0; row < row_count(values); ++row) {
      const T* keys = values.data<T>() + row * length;
      const auto precedes = [&](std::int64_t a, std::int64_t b) {
        if (is_less(keys[a], keys[b])) return order == Order::ascending;
        return is_less(keys[b], keys[a]) ? order == Order::descending : a < b;
      };
      std::iota(places.begin(), places.end(), 0);
      std::nth_element(places.begin(), places.begin() + count, places.end(), precedes);
      std::sort(places.begin(), places.begin() + count, precedes);
      std::copy_n(places.begin(), count, result.data<std::int64_t>() + row * count);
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

/// KISS FFT is a mixed-radix Cooley-Tukey transform. It is scalar, so float64 costs no more.
Array fft(const char* /*op*/, Direction direction, const Array& array) {
  const Array values = on_host(array);
  const std::int64_t length = values.size(-2);
  const Array result = Array::empty(values.shape(), values.dtype());
  const kissfft<double> plan(length, direction == Direction::inverse);
  std::vector<std::complex<double>> signal(length);
  std::vector<std::complex<double>> spectrum(length);
  for_real(values.dtype(), [&]<class T>() {
    for (std::int64_t first = 0; first < values.numel(); first += 2 * length) {
      std::copy_n(values.data<T>() + first, 2 * length, reinterpret_cast<double*>(signal.data()));
      plan.transform(signal.data(), spectrum.data());
      std::copy_n(reinterpret_cast<double*>(spectrum.data()), 2 * length, result.data<T>() + first);
    }
  });
  return result.to(array.device());
}

#else

Array fft(const char* op, Direction /*direction*/, const Array& /*array*/) {
  fail("{}: Lockstep was built without KISS FFT. Install it (libkissfft-dev), and build again", op);
}

#endif

}  // namespace lockstep::detail::composite
