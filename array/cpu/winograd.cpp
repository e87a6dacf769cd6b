// Winograd convolution, F(2x2, 3x3), after Lavin and Gray.
//
// In one dimension, two results of a filter of three taps are results(pixels(d) filter(g)), for
// three small linear transforms. That takes four multiplications rather than six. Applied down and
// across, a square of 2 by 2 results takes 16 rather than 36. So the output is cut into such
// squares. A run of squares that fits the cache is transformed into 16 matrices, each is multiplied
// by a transformed filter, and the products are transformed back.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/array/cpu/vectorized.h>

namespace lockstep::detail::cpu::winograd {

constexpr int channel_lanes = 8;

/// Eight channels at each point of a row or column of a square.
template <std::size_t count>
using Taps = std::array<Vector<float, channel_lanes>, count>;

constexpr auto pixels = [](const Taps<4>& d) {
  return Taps<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
constexpr auto filter = [](const Taps<3>& g) {
  return Taps<4>{g[0], (g[0] + g[2] + g[1]) * 0.5F, (g[0] + g[2] - g[1]) * 0.5F, g[2]};
};
constexpr auto results = [](const Taps<4>& m) {
  return Taps<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
};

// The gradient of the filter runs through the transposes of the last two.
constexpr auto results_transposed = [](const Taps<2>& y) {
  return Taps<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]};
};
constexpr auto filter_transposed = [](const Taps<4>& u) {
  return Taps<3>{u[0] + (u[1] + u[2]) * 0.5F, (u[1] - u[2]) * 0.5F, (u[1] + u[2]) * 0.5F + u[3]};
};

/// Applies `map` down and across a square of `side`, for `channels` at each place. from(place) and
/// to(place) say where the channels lie, counting places row by row.
template <std::size_t side, class Map, class From, class To>
void transform(Map map, std::int64_t channels, From from, To to) {
  using Mapped = decltype(map(Taps<side>()));
  constexpr std::size_t mapped_side = std::tuple_size_v<Mapped>;
  for (std::int64_t channel = 0; channel < channels; channel += channel_lanes) {
    std::array<Taps<side>, mapped_side> rows;
#pragma GCC unroll 4
    for (std::size_t j = 0; j < side; ++j) {
      Taps<side> column;
#pragma GCC unroll 4
      for (std::size_t i = 0; i < side; ++i)
        column[i] = vector_at<channel_lanes>(from(i * side + j) + channel).lanes;
      const Mapped mapped = map(column);
#pragma GCC unroll 4
      for (std::size_t i = 0; i < mapped_side; ++i) rows[i][j] = mapped[i];
    }
#pragma GCC unroll 4
    for (std::size_t i = 0; i < mapped_side; ++i) {
      const Mapped mapped = map(rows[i]);
#pragma GCC unroll 4
      for (std::size_t j = 0; j < mapped_side; ++j) {
        vector_at<channel_lanes>(to(i * mapped_side + j) + channel).lanes = mapped[j];
      }
    }
  }
}

}  // namespace lockstep::detail::cpu::winograd

namespace lockstep::detail::cpu {
namespace {

/// A matrix for each place of a transformed square.
class Planes {
 public:
  static constexpr int count = 16;

  Planes(std::int64_t rows, std::int64_t columns)
      : columns_(columns),
        pitch_(rows * columns + skew),
        memory_(Array::empty({count, pitch_})),
        first_(memory_.data<float>()) {}

  Matrix<float> operator[](int place) const { return {first_ + place * pitch_, columns_}; }
  /// Where a row begins, given the place.
  auto row(std::int64_t number) const {
    return [first = (*this)[0].at(number, 0), pitch = pitch_](std::size_t place) {
      return first + place * pitch;
    };
  }

 private:
  static constexpr std::int64_t skew = 80;  // Keeps the planes out of each other's cache sets.

  std::int64_t columns_;
  std::int64_t pitch_;
  Array memory_;
  float* first_;
};

struct Squares {
  Squares(const Array& images, const Array& results)
      : down(divide_up(results.size(1), 2)),
        across(divide_up(results.size(2), 2)),
        count(results.size(0) * down * across),
        // Large filters leave the cache anyway, and are then best read seldom.
        run(images.size(3) * results.size(3) <= 16384 ? 48 : 144) {}

  /// Calls visit(square - first, pixel) for some squares. pixel(place) is where `images` has that
  /// place of a window of `side`, or else `outside`.
  template <std::size_t side, class Visit>
  void for_each(const Images<float>& images, Window::Pair padding, float* outside,
                std::int64_t first, std::int64_t end, Visit visit) const {
    vectorized([=, *this] {
      for (std::int64_t square = first; square < end; ++square) {
        const std::int64_t line = square / across;
        const std::int64_t top = line % down * 2 - padding[0];
        const std::int64_t left = square % across * 2 - padding[1];
        const std::int64_t corner = line / down * images.image_stride + top * images.row_stride +
                                    left * images.pixel_stride;
        constexpr std::int64_t places = side * side;
        std::array<float*, places> pixels;
#pragma GCC unroll 16
        for (std::int64_t place = 0; place < places; ++place) {
          const std::int64_t i = place / side;
          const std::int64_t j = place % side;
          const bool inside =
              top + i >= 0 && top + i < images.height && left + j >= 0 && left + j < images.width;
          const std::int64_t offset = corner + i * images.row_stride + j * images.pixel_stride;
          pixels[place] = inside ? images.first + offset : outside;
        }
        visit(square - first, [&](std::size_t place) { return pixels[place]; });
      }
    });
  }

  /// Roughly the memory of `images` that the run from `first` on is the first to touch.
  std::span<float> memory_of(const Images<float>& images, std::int64_t first) const {
    const auto start_of = [&](std::int64_t square) {
      const std::int64_t line = std::min(square, count) / across;
      const std::int64_t row =
          line / down * images.height + std::min(line % down * 2, images.height);
      const std::int64_t pixel = (row + 1) * images.width + square % across * 4;
      return images.first + std::min(pixel * images.channels, images.count * images.elements());
    };
    return {start_of(first), std::max(start_of(first), start_of(first + run))};
  }

  template <std::size_t side, class Map>
  void gather(Map map, const Images<float>& images, Window::Pair padding, std::int64_t first,
              std::int64_t end, const Planes& planes) const {
    std::vector<float> zeros(images.channels);
    for_each<side>(images, padding, zeros.data(), first, end, [&](std::int64_t row, auto pixel) {
      winograd::transform<side>(map, images.channels, pixel, planes.row(row));
    });
  }

  std::int64_t down;
  std::int64_t across;
  std::int64_t count;
  std::int64_t run;  ///< How many are transformed at a time.
};

/// The transforms are bound by memory, so each product of a run prefetches a share of their data.
std::span<float> share_of(const std::array<std::span<float>, 2>& both, int place) {
  constexpr int shares = Planes::count / 2;
  const std::span<float> whole = both[place / shares];
  const std::size_t size = whole.size() / shares;
  return whole.subspan(place % shares * size, size);
}

/// Where a row of [3, 3, rows, columns] begins, given the tap.
auto taps_of(const Array& filters, std::int64_t row, bool flipped) {
  return [first = filters.data<float>() + row * filters.size(3),
          pitch = filters.size(2) * filters.size(3),
          flipped](std::size_t tap) { return first + (flipped ? 8 - tap : tap) * pitch; };
}

void convolve_squares(const Squares& squares, std::int64_t begin, std::int64_t end,
                      Window::Pair padding, const Array& images, const Planes& weights,
                      const Array& results) {
  const Images<float> in(images);
  const Images<float> out(results);
  const Planes pixels(squares.run, in.channels);
  const Planes products(squares.run, out.channels);
  std::vector<float> discarded(out.channels);
  for (std::int64_t first = begin; first < end; first += squares.run) {
    const std::int64_t last = std::min(first + squares.run, end);
    squares.gather<4>(winograd::pixels, in, padding, first, last, pixels);
    const std::array ahead{squares.memory_of(out, first), squares.memory_of(in, last)};
    for (int place = 0; place < Planes::count; ++place) {
      multiply<float>({pixels[place],
                       weights[place],
                       products[place],
                       last - first,
                       out.channels,
                       in.channels,
                       {},
                       share_of(ahead, place)});
    }
    squares.for_each<2>(out, {}, discarded.data(), first, last, [&](std::int64_t row, auto pixel) {
      winograd::transform<4>(winograd::results, out.channels, products.row(row), pixel);
    });
  }
}

/// Sums the contributions of some squares to the filters' gradient.
void sum_for_filters(const Squares& squares, std::int64_t begin, std::int64_t end,
                     Window::Pair padding, const Array& images, const Array& results,
                     const Array& filters) {
  const Images<float> in(images);
  const Images<float> out(results);
  const Planes pixels(squares.run, in.channels);
  const Planes products(squares.run, out.channels);
  const Planes sums(in.channels, out.channels);
  for (std::int64_t first = begin; first < end; first += squares.run) {
    const std::int64_t last = std::min(first + squares.run, end);
    squares.gather<4>(winograd::pixels, in, padding, first, last, pixels);
    squares.gather<2>(winograd::results_transposed, out, {}, first, last, products);
    const std::array ahead{squares.memory_of(in, last), squares.memory_of(out, last)};
    for (int place = 0; place < Planes::count; ++place) {
      multiply<float>({pixels[place].transposed(), products[place], sums[place], in.channels,
                       out.channels, last - first, first > begin ? sums[place] : Matrix<float>{},
                       share_of(ahead, place)});
    }
  }
  for_each_item(in.channels, Planes::count * out.channels, [&](std::int64_t row) {
    winograd::transform<4>(winograd::filter_transposed, out.channels, sums.row(row),
                           taps_of(filters, row, false));
  });
}

/// The same by pairwise summation, since each run is added to the float sums of those before it.
void sum_pairwise_for_filters(const Squares& squares, std::int64_t begin, std::int64_t end,
                              Window::Pair padding, const Array& images, const Array& results,
                              const Array& filters) {
  constexpr std::int64_t most_runs = 128;
  if (end - begin <= most_runs * squares.run) {
    return sum_for_filters(squares, begin, end, padding, images, results, filters);
  }
  const std::int64_t middle = std::midpoint(begin, end);
  sum_pairwise_for_filters(squares, begin, middle, padding, images, results, filters);
  const Array rest = Array::empty(filters.shape());
  sum_pairwise_for_filters(squares, middle, end, padding, images, results, rest);
  auto* sums = filters.data<float>();
  std::transform(sums, sums + filters.numel(), rest.data<float>(), sums, std::plus());
}

/// For images [n, height, width, channels] and filters [3, 3, channels in, channels out]. `padding`
/// may be negative. With `flipped`, the filters are rotated by 180 degrees.
void convolve_3x3(Window::Pair padding, bool flipped, const Array& images, const Array& filters,
                  const Output& results) {
  const std::int64_t channels = filters.size(3);
  const Planes weights(filters.size(2), channels);
  for_each_item(filters.size(2), Planes::count * channels, [&](std::int64_t row) {
    winograd::transform<3>(winograd::filter, channels, taps_of(filters, row, flipped),
                           weights.row(row));
  });

  // A square's results do not depend on the others in its run, so any split gives the same bits.
  const Squares squares(images, results);
  const std::int64_t share = divide_up(squares.count, free_threads());
  const std::int64_t grain = share < squares.run / 2 ? squares.count : share;
  parallel_for(squares.count, grain, [&](std::int64_t begin, std::int64_t end) {
    convolve_squares(squares, begin, end, padding, images, weights, results);
  });
}

void convolve_3x3_for_filters(Window::Pair padding, const Array& images, const Array& results,
                              const Output& filters) {
  // Groups of squares are summed apart, and shapes alone fix the groups, so threads do not change
  // the bits. With one group, threads divide its products.
  constexpr std::int64_t most_groups = 16;
  constexpr std::int64_t most_elements = std::int64_t{1} << 20;
  const Squares squares(images, results);
  const std::int64_t allowed =
      std::min({most_groups, most_elements / filters.numel(), squares.count / (4 * squares.run)});
  const auto groups = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(allowed));
  if (groups <= 1) {
    return sum_pairwise_for_filters(squares, 0, squares.count, padding, images, results, filters);
  }

  const Array shares = Array::empty(filters.shape().inserted(0, groups));
  parallel_for(groups, 1, [&](std::int64_t group, std::int64_t next) {
    sum_pairwise_for_filters(squares, squares.count * group / groups, squares.count * next / groups,
                             padding, images, results, shares.select(0, group));
  });
  CpuKernels().reduce(Reduce::sum, shares.reshape({1, groups, filters.numel()}), filters);
}

bool suits_winograd(const ConvolutionParams& params, Dtype dtype) {
  constexpr std::int64_t fewest_pixels = 256;  // Below this, the filters' transform dominates.
  const Window& window = params.window;
  return dtype == Dtype::float32 && params.groups == 1 && window.size == Window::Pair{3, 3} &&
         window.stride == Window::Pair{1, 1} && window.dilation == Window::Pair{1, 1} &&
         params.weight[0] % winograd::channel_lanes == 0 &&
         params.weight[1] % winograd::channel_lanes == 0 &&
         params.output.erased(1).numel() >= fewest_pixels && params.input.numel() > 0;
}

}  // namespace

void offer_winograd(OpKernels& kernels) {
  kernels.convolution.offer([](const char* op, const ConvolutionParams& params, const Array& input,
                               const Array& weight) -> std::optional<Array> {
    if (!suits_winograd(params, input.dtype())) return std::nullopt;
    const Array output = empty_beside(input, with_channels_last(params.output));
    launch(op, convolve_3x3, params.window.padding, false, channels_last(input),
           weight.permute({2, 3, 1, 0}).contiguous(), Output(output));
    return channels_first(output);
  });
  // The input's gradient is a convolution too, with flipped filters whose channels are swapped.
  kernels.convolution_backward_input.offer([](const char* op, const ConvolutionParams& params,
                                              const Array& grad,
                                              const Array& weight) -> std::optional<Array> {
    if (!suits_winograd(params, grad.dtype())) return std::nullopt;
    const Window::Pair padding{2 - params.window.padding[0], 2 - params.window.padding[1]};
    const Array result = empty_beside(grad, with_channels_last(params.input));
    launch(op, convolve_3x3, padding, true, channels_last(grad),
           weight.permute({2, 3, 0, 1}).contiguous(), Output(result));
    return channels_first(result);
  });
  kernels.convolution_backward_weight.offer([](const char* op, const ConvolutionParams& params,
                                               const Array& grad,
                                               const Array& input) -> std::optional<Array> {
    if (!suits_winograd(params, grad.dtype())) return std::nullopt;
    const Array filters = empty_beside(grad, {3, 3, params.weight[1], params.weight[0]});
    launch(op, convolve_3x3_for_filters, params.window.padding, channels_last(input),
           channels_last(grad), Output(filters));
    return filters.permute({3, 2, 0, 1});
  });
}

}  // namespace lockstep::detail::cpu
