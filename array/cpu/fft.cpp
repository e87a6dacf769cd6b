// The fast Fourier transform of many signals at once, with one signal in each SIMD lane.
//
// It is Stockham's form of the mixed-radix Cooley-Tukey algorithm: each pass reads one buffer and
// writes the other in a new order, so the result needs no bit reversal. All lanes do the same
// scalar arithmetic, so there are no shuffles, and a signal's bits do not depend on its neighbours.
#include <array>
#include <complex>
#include <cstring>
#include <numbers>
#include <type_traits>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/strided.h>

namespace lockstep::detail::cpu {
namespace {

constexpr std::int64_t largest_radix = 31;

/// The factors of a length, or none if it has a prime factor that is too large.
std::vector<std::int64_t> radices_of(std::int64_t length) {
  std::vector<std::int64_t> radices;
  for (; length % 4 == 0; length /= 4) radices.push_back(4);
  for (std::int64_t radix = 2; radix <= largest_radix; ++radix) {
    for (; length % radix == 0; length /= radix) radices.push_back(radix);
  }
  return length == 1 ? radices : std::vector<std::int64_t>();
}

/// Calls `use` with the radix, as a constant if it is a common one, so that its loops unroll.
void with_radix(std::int64_t radix, auto use) {
  if (radix == 4) return use(std::integral_constant<std::int64_t, 4>());
  if (radix == 2) return use(std::integral_constant<std::int64_t, 2>());
  if (radix == 3) return use(std::integral_constant<std::int64_t, 3>());
  if (radix == 5) return use(std::integral_constant<std::int64_t, 5>());
  use(radix);
}

/// One element of each of the signals that fill a register. GCC keeps a wider vector in memory.
template <class T, int lanes>
struct Points {
  Points operator+(const Points& other) const {
    return {real + other.real, imaginary + other.imaginary};
  }
  Points operator-(const Points& other) const {
    return {real - other.real, imaginary - other.imaginary};
  }
  Points operator*(T by) const { return {real * by, imaginary * by}; }
  Points times_i() const { return {-imaginary, real}; }
  Points operator*(std::complex<T> by) const {
    return {real * by.real() - imaginary * by.imag(), imaginary * by.real() + real * by.imag()};
  }

  alignas(lanes * sizeof(T)) Vector<T, lanes> real;
  Vector<T, lanes> imaginary;
};

template <class T, int lanes>
class Stockham {
 public:
  using Point = Points<T, lanes>;

  Stockham(std::int64_t length, Direction direction)
      : radices_(radices_of(length)), is_forward_(direction == Direction::forward) {
    const double turn = (is_forward_ ? -2 : 2) * std::numbers::pi / static_cast<double>(length);
    for (std::int64_t i = 0; i < length; ++i)
      roots_.emplace_back(std::polar(1.0, turn * static_cast<double>(i)));
  }

  /// Returns whichever of the two buffers ends with the spectrum.
  Point* transform(Point* signal, Point* spare) const {
    std::int64_t done = 1;
    for (const std::int64_t radix : radices_) {
      with_radix(radix, [=, this](auto known) {
        vectorized_for<lanes * sizeof(T)>([=, this] { pass(known, done, signal, spare); });
      });
      std::swap(signal, spare);
      done *= radix;
    }
    return signal;
  }

 private:
  /// Splits each of `count` interleaved transforms into `radix` shorter ones.
  void pass(auto radix, std::int64_t count, const Point* from, Point* to) const {
    const std::int64_t apart = std::ssize(roots_) / radix;
    const std::complex<T>* const roots = roots_.data();
    for (std::int64_t first = 0; first < apart; first += count) {
      for (std::int64_t which = 0; which < count; ++which) {
        const auto term = [=](std::int64_t j) { return from[first + which + j * apart]; };
        const auto put = [=](std::int64_t k, const Point& sum) {
          to[first * radix + which + k * count] =
              k == 0 || first == 0 ? sum : sum * roots[first * k];
        };
        if (radix == 4) {
          butterfly_of_four(term, put);
        } else if (radix == 2) {
          put(0, term(0) + term(1));
          put(1, term(0) - term(1));
        } else {
          odd_butterfly(radix, roots, apart, term, put);
        }
      }
    }
  }

  void butterfly_of_four(auto term, auto put) const {
    const Point even_sum = term(0) + term(2);
    const Point even_difference = term(0) - term(2);
    const Point odd_sum = term(1) + term(3);
    const Point odd_difference = is_forward_ ? term(3) - term(1) : term(1) - term(3);
    const Point turned = odd_difference.times_i();
    put(0, even_sum + odd_sum);
    put(1, even_difference + turned);
    put(2, even_sum - odd_sum);
    put(3, even_difference - turned);
  }

  /// Terms j and radix - j meet conjugate roots, so their sum needs only the cosines and their
  /// difference only the sines. Results k and radix - k then differ in one sign.
  static void odd_butterfly(auto radix, const std::complex<T>* roots, std::int64_t apart, auto term,
                            auto put) {
    const std::int64_t half = radix / 2;
    std::array<Point, largest_radix / 2 + 1> sums;
    std::array<Point, largest_radix / 2 + 1> differences;
    const Point first = term(0);
    Point total = first;
#pragma GCC unroll 2
    for (std::int64_t j = 1; j <= half; ++j) {
      sums[j] = term(j) + term(radix - j);
      differences[j] = term(j) - term(radix - j);
      total = total + sums[j];
    }
    put(0, total);
#pragma GCC unroll 2
    for (std::int64_t k = 1; k <= half; ++k) {
      Point even = first;
      Point odd{};
#pragma GCC unroll 2
      for (std::int64_t j = 1, power = k; j <= half;
           ++j, power += power + k < radix ? k : k - radix) {
        even = even + sums[j] * roots[power * apart].real();
        odd = odd + differences[j] * roots[power * apart].imag();
      }
      put(k, even + odd.times_i());
      put(radix - k, even - odd.times_i());
    }
  }

  std::vector<std::int64_t> radices_;
  bool is_forward_;
  std::vector<std::complex<T>> roots_;
};

/// Moves a row of signals between an array and the lanes of a buffer.
template <class T, int lanes>
class Signals {
 public:
  Signals(const Array& array, int dim, bool is_real)
      : starts((is_real ? array : array.select(-1, 0)).select(dim, 0)),
        points(array.size(dim)),
        stride_(array.stride(dim)),
        parts_(is_real ? 1 : 2),
        part_stride_(is_real ? 0 : array.stride(-1)) {}

  void move(Block signals, std::int64_t count, T* buffer, bool is_load) const {
    // Interleaved real and imaginary parts are one sequence, which a transpose moves faster.
    const bool is_one_sequence = parts_ == 2 && stride_ == 2 * part_stride_;
    for (std::int64_t part = 0; part < (is_one_sequence ? 1 : parts_); ++part) {
      const Block outer{signals.first + part * part_stride_ * sizeof(T), signals.stride,
                        is_one_sequence ? part_stride_ : stride_};
      const Block inner{reinterpret_cast<std::byte*>(buffer) + part * lanes * sizeof(T), 1,
                        is_one_sequence ? lanes : 2 * lanes};
      block_copy(dtype_of<T>(), dtype_of<T>())(is_load ? outer : inner, is_load ? inner : outer,
                                               {is_one_sequence ? 2 * points : points, count});
    }
  }

  Array starts;
  std::int64_t points;

 private:
  std::int64_t stride_;
  std::int64_t parts_;
  std::int64_t part_stride_;
};

template <class T, int lanes>
void transform_in_lanes(const FftParams& params, const Array& input, const Array& output) {
  using Point = Points<T, lanes>;
  const Stockham<T, lanes> plan(params.length, params.direction);
  const Signals<T, lanes> from(input, params.dim, params.is_input_real);
  const Signals<T, lanes> to(output, params.dim, params.is_output_real);
  const auto scale = [&](Point* values, std::int64_t count) {
    vectorized_for<lanes * sizeof(T)>([=] {
      for (std::int64_t i = 0; i < count; ++i) {
        const auto factor = static_cast<T>(params.factor(i));
        values[i] = {values[i].real * factor, values[i].imaginary * factor};
      }
    });
  };
  const bool is_scaled = params.scale != 1 || params.counts_mirror_images;
  const BlockedWalk<2> walk({&from.starts, &to.starts}, lanes);
  parallel_for(
      walk.blocks(), grain_for(params.length * lanes), [&](std::int64_t begin, std::int64_t end) {
        const Array memory = Array::empty({2, params.length, 2, lanes}, input.dtype());
        auto* const buffer = memory.data<Point>();
        walk.for_each_block(begin, end, [&](const auto& blocks, BlockShape shape) {
          const bool fills_buffer = !params.is_input_real && from.points == params.length &&
                                    shape.rows * shape.length == lanes;
          if (!fills_buffer) std::memset(buffer, 0, params.length * sizeof(Point));
          const auto move = [&](const Signals<T, lanes>& signals, Block block, Point* points,
                                bool is_load) {
            for (std::int64_t row = 0; row < shape.rows; ++row) {
              signals.move({block.row<std::byte>(row * sizeof(T)), block.stride}, shape.length,
                           reinterpret_cast<T*>(points) + row * shape.length, is_load);
            }
          };
          move(from, blocks[0], buffer, true);
          if (is_scaled && params.is_output_real) scale(buffer, from.points);
          Point* const spectrum = plan.transform(buffer, buffer + params.length);
          if (is_scaled && !params.is_output_real) scale(spectrum, to.points);
          move(to, blocks[1], spectrum, false);
        });
      });
}

template <class T>
void transform_signals(const FftParams& params, const Array& input, const Array& output) {
  if (widest_vectors() == Vectors::avx512) {
    transform_in_lanes<T, 64 / sizeof(T)>(params, input, output);
  } else {
    transform_in_lanes<T, 32 / sizeof(T)>(params, input, output);
  }
}

/// The result keeps the input's order in memory, with the real parts apart from the imaginary ones.
Array empty_spectrum(const FftParams& params, const Array& input) {
  const Array signals = params.is_input_real ? input : input.select(-1, 0);
  const Shape shape = signals.shape().with(params.dim, params.kept);
  const Shape strides = dense_strides_like(shape, signals.strides());
  if (params.is_output_real)
    return ArrayAccess::view(empty_beside(input, shape), shape, strides, 0);
  const Shape pairs = shape.inserted(shape.size(), 2);
  return ArrayAccess::view(empty_beside(input, pairs), pairs,
                           strides.inserted(shape.size(), shape.numel()), 0);
}

}  // namespace

void offer_fft(OpKernels& kernels) {
  kernels.fft.offer([](const char* op, const FftParams& params,
                       const Array& input) -> std::optional<Array> {
    constexpr std::int64_t longest = 1 << 16;  // The buffers take up to 256 bytes for each point.
    if (input.numel() == 0 || params.kept == 0 || params.length > longest ||
        radices_of(params.length).empty()) {
      return std::nullopt;
    }
    Output output(empty_spectrum(params, input));
    launch(op,
           input.dtype() == Dtype::float32 ? transform_signals<float> : transform_signals<double>,
           params, input, output);
    return output;
  });
}

}  // namespace lockstep::detail::cpu
