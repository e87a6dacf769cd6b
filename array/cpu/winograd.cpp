// Winograd convolution, F(4x4, 3x3).
//
// Applied down and across, the maps in winograd_transforms.h give a square of 4 by 4 results with
// 36 multiplications rather than 144. So each plane of the output is cut into such squares. A run
// of squares that fits the cache is transformed into 36 matrices, one for each place. Each matrix
// is multiplied by that place's transformed filters, and the products are transformed back. Taps
// along the depth are more terms of those products, so a plane is transformed once for all of them.
#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include <lockstep/array/cpu/convolution.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/tiles.h>
#include <lockstep/array/cpu/transpose.h>
#include <lockstep/array/cpu/winograd_transforms.h>

namespace lockstep::detail::cpu::winograd {
namespace {

constexpr int places = pixel_side * pixel_side;
constexpr std::int64_t taps_in_plane = 9;
constexpr std::int64_t widest_strip = 64;

/// Calls loop<lanes>() with the widest vectors that divide `channels`.
template <class Loop>
void in_vectors_for(std::int64_t channels, const Loop& loop) {
  if (widest_vectors() == Vectors::avx512 && channels % 16 == 0) {
    run_with_avx512([&] { loop.template operator()<16>(); });
  } else {
    narrowly_vectorized([&] { loop.template operator()<8>(); });
  }
}

template <class Lanes>
bool are_zeros(const Lanes& lanes) {
  bool all = true;
  for (std::size_t lane = 0; lane < sizeof(Lanes) / sizeof(float); ++lane)
    all = all && lanes[lane] == 0;
  return all;
}

/// A matrix for each place of a transformed square.
class Places {
 public:
  Places() = default;
  /// The gaps keep rows, and matrices, out of each other's cache sets.
  Places(std::int64_t rows, std::int64_t columns)
      : pitch_(columns % 256 == 0 ? columns + 16 : columns),
        place_stride_(divide_up(rows * pitch_, 32) * 32 + 16),
        memory_(Array::empty({places, place_stride_})),
        first_(memory_.data<float>()) {}

  Matrix<float> operator[](int place) const { return {first_ + place * place_stride_, pitch_}; }
  /// Where a row begins, given the place.
  auto row(std::int64_t number) const {
    return [first = first_ + number * pitch_, stride = place_stride_](std::size_t place) {
      return first + place * stride;
    };
  }
  /// For the matrix after that of `place`.
  Prefetcher next_after(int place) const {
    return place + 1 < places ? Prefetcher((*this)[place + 1], 1, place_stride_) : Prefetcher();
  }

 private:
  std::int64_t pitch_ = 0;
  std::int64_t place_stride_ = 0;
  Array memory_;
  float* first_ = nullptr;
};

/// The squares at some sites, in some consecutive planes. A site is a square's position in its
/// plane, counted through the batch. Its matrices have a row for each, plane by plane.
struct SquareRun {
  std::int64_t rows() const { return planes * sites; }

  std::int64_t first_plane;
  std::int64_t planes;
  std::int64_t first_site;
  std::int64_t sites;
};

/// Cuts an output into squares, and those into runs.
class Squares {
 public:
  Squares(const Shape& output, std::int64_t longest_run)
      : depth_(output[1]),
        down_(divide_up(output[2], result_side)),
        across_(divide_up(output[3], result_side)),
        sites_(output[0] * down_ * across_),
        run_planes_(even_size(depth_, 16)),
        run_sites_(even_size(sites_, std::max<std::int64_t>(longest_run / run_planes_, 1))) {}

  std::int64_t runs() const {
    return divide_up(depth_, run_planes_) * divide_up(sites_, run_sites_);
  }
  SquareRun run(std::int64_t number) const {
    const std::int64_t site = number % divide_up(sites_, run_sites_) * run_sites_;
    const std::int64_t plane = number / divide_up(sites_, run_sites_) * run_planes_;
    return {plane, std::min(run_planes_, depth_ - plane), site,
            std::min(run_sites_, sites_ - site)};
  }

  /// Calls visit(row, pixel) for some rows of a run. pixel(place) is where `volumes` has that place
  /// of a square of `side`, or else `outside`.
  template <std::int64_t side, class Visit>
  void for_each(const SquareRun& run, std::int64_t begin, std::int64_t end, const Array& volumes,
                const VolumeWindow& window, float* outside, Visit visit) const {
    const Shape shape = volumes.shape();
    const Shape strides = volumes.strides();
    auto* const first = volumes.data<float>();
    const auto pixels_of = [&](std::int64_t row) {
      const std::int64_t site = run.first_site + row % run.sites;
      const std::int64_t line = site / across_;
      const std::int64_t plane = run.first_plane + row / run.sites - window[0].padding;
      const std::int64_t top = line % down_ * result_side - window[1].padding;
      const std::int64_t left = site % across_ * result_side - window[2].padding;
      const std::int64_t corner =
          line / down_ * strides[0] + plane * strides[1] + top * strides[2] + left * strides[3];
      const auto is_within = [](std::int64_t place, std::int64_t size) {
        return static_cast<std::uint64_t>(place) < static_cast<std::uint64_t>(size);
      };
      const std::int64_t height = is_within(plane, shape[1]) ? shape[2] : 0;
      std::array<float*, side * side> pointers;
#pragma GCC unroll 6
      for (std::int64_t i = 0; i < side; ++i) {
        const std::int64_t width = is_within(top + i, height) ? shape[3] : 0;
#pragma GCC unroll 6
        for (std::int64_t j = 0; j < side; ++j) {
          pointers[i * side + j] = is_within(left + j, width)
                                       ? first + (corner + i * strides[2] + j * strides[3])
                                       : outside;
        }
      }
      return pointers;
    };
    // A square's pixels lie too far apart for the processor to foresee, so the next square's are
    // prefetched while this one is transformed.
    std::array squares{pixels_of(begin), decltype(pixels_of(0))()};
    for (std::int64_t row = begin; row < end; ++row) {
      const auto& current = squares[(row - begin) % 2];
      auto& next = squares[(row - begin + 1) % 2];
      next = pixels_of(std::min(row + 1, end - 1));
      for (std::int64_t channel = 0; channel < std::min(shape[4], widest_strip); channel += 16) {
#pragma GCC unroll 36
        for (const float* pixel : next) __builtin_prefetch(pixel + channel);
      }
      visit(row, [&](std::size_t place) { return current[place]; });
    }
  }

  /// Transforms the squares of a run. With taps along the depth, the run has that many more planes.
  template <std::int64_t side, class Map>
  Places gather(Map map, SquareRun run, const Array& volumes, const VolumeWindow& window) const {
    const std::int64_t channels = volumes.size(4);
    run.planes += window[0].taps - 1;
    Places transformed(run.rows(), channels);
    std::vector<float> zeros(channels);
    parallel_for(run.rows(), divide_up(run.rows(), free_threads()),
                 [&](std::int64_t begin, std::int64_t end) {
                   in_vectors_for(channels, [&]<int lanes>() {
                     for_each<side>(run, begin, end, volumes, window, zeros.data(),
                                    [&](std::int64_t row, auto pixel) {
                                      transform<lanes, side>(map, channels, pixel,
                                                             transformed.row(row));
                                    });
                   });
                 });
    return transformed;
  }

  /// Transforms a run's products into some channels of the output. Returns whether all are finite.
  bool scatter(const SquareRun& run, const Places& products, const Array& output) const {
    const std::int64_t channels = output.size(4);
    std::array<float, widest_strip> discarded;
    bool is_finite = true;
    in_vectors_for(channels, [&]<int lanes>() {
      Vector<float, lanes> zeros{};
      for_each<result_side>(
          run, 0, run.rows(), output, {}, discarded.data(), [&](std::int64_t row, auto pixel) {
            zeros += transform<lanes, pixel_side>(results, channels, products.row(row), pixel)[0];
          });
      is_finite = are_zeros(zeros);
    });
    return is_finite;
  }

 private:
  std::int64_t depth_;
  std::int64_t down_;
  std::int64_t across_;
  std::int64_t sites_;
  std::int64_t run_planes_;
  std::int64_t run_sites_;
};

/// A run's matrices should stay in the L2 cache. Where they cannot, neither can the filters, which
/// are then best read seldom.
std::int64_t longest_run_for(std::int64_t from, std::int64_t to) {
  const std::int64_t fitting = 4096 / (from + std::min(to, widest_strip));
  return fitting >= 16 ? std::max<std::int64_t>(fitting / 24, 1) * 24 : deepest_block;
}

/// The taps of a strip of filters, with a row for each tap and a column for each filter.
using TapRows = std::vector<float>;

auto tap_rows(float* first, bool flipped) {
  return [=](std::size_t tap) {
    return first + (flipped ? taps_in_plane - 1 - tap : tap) * widest_strip;
  };
}

/// The transformed filters that give `width` channels from `left` on, as [taps along the depth *
/// channels from, width]. For the input's gradient, the weight's two sets of channels swap roles
/// and its taps are flipped.
Places transform_filters(const Array& weight, bool is_backward, std::int64_t left,
                         std::int64_t width) {
  const std::int64_t depth = weight.size(2);
  const std::int64_t taps = depth * taps_in_plane;
  const std::int64_t from = weight.size(is_backward ? 0 : 1);
  const std::int64_t from_stride = is_backward ? weight.size(1) * taps : taps;
  const std::int64_t to_stride = is_backward ? taps : weight.size(1) * taps;
  // Taps are transposed from runs of memory that are as long as the layout allows.
  const std::int64_t together = is_backward ? 1 : 8;
  const Matrix<float> filters{weight.data<float>() + left * to_stride, to_stride};
  Places transformed(depth * from, width);
  TapRows rows(together * taps * widest_strip);
  in_vectors_for(width, [&]<int lanes>() {
    for (std::int64_t first = 0; first < from; first += together) {
      transpose(filters.at(0, first * from_stride), to_stride, rows.data(), widest_strip, width,
                together * taps);
      const Matrix<float> next =
          filters.from(0, std::min(first + 2 * together, from - together) * from_stride);
      Prefetcher ahead = is_backward ? Prefetcher(next, 1, width * taps)
                                     : Prefetcher(next, width, together * taps);
      ahead.spread_over(together * depth);
      for (std::int64_t item = 0; item < together * depth; ++item) {
        const std::int64_t plane = is_backward ? depth - 1 - item % depth : item % depth;
        ahead.advance();
        transform<lanes, 3>(filter, width,
                            tap_rows(&rows[item * taps_in_plane * widest_strip], is_backward),
                            transformed.row(plane * from + first + item / depth));
      }
    }
  });
  return transformed;
}

/// `pixels` has the run's squares and `filters` one strip.
Places multiply_places(const SquareRun& run, const Places& pixels, const Places& filters,
                       std::int64_t depth, std::int64_t from, std::int64_t width) {
  Places products(run.rows(), width);
  // A block is all the taps along the depth, or else some channels of one.
  const std::int64_t k = even_size(from, deepest_block);
  const std::int64_t together = depth * from <= deepest_block ? depth : 1;
  std::vector<std::int64_t> planes(depth);
  for (std::int64_t tap = 0; tap < depth; ++tap)
    planes[tap] = tap * run.sites * pixels[0].row_stride;
  for (int place = 0; place < places; ++place) {
    for (std::int64_t tap = 0; tap < depth; tap += together) {
      for (std::int64_t front = 0; front < from; front += k) {
        const bool is_first = tap + front == 0;
        multiply_block<float>(
            {pixels[place].from(0, front),
             Strips<float>::in_place(filters[place].from(tap * from + front, 0)), products[place],
             run.rows(), width, std::min(k, from - front),
             is_first ? Matrix<float>{} : products[place],
             std::span(planes).subspan(tap, together)},
            is_first && from * width >= 2048 ? filters.next_after(place) : Prefetcher());
      }
    }
  }
  return products;
}

/// The padding may be negative.
bool convolve(const VolumeWindow& window, const Array& input, const Array& weight, bool is_backward,
              const Array& output) {
  const std::int64_t from = input.size(4);
  const std::int64_t to = output.size(4);
  const std::int64_t strips = divide_up(to, widest_strip);
  const auto filters_for = [&](std::int64_t strip) {
    return transform_filters(weight, is_backward, strip * widest_strip,
                             std::min(widest_strip, to - strip * widest_strip));
  };
  const Squares squares(output.shape(), longest_run_for(from, to));
  // Filters that only one run needs are transformed as it needs them, and so stay in a cache.
  std::vector<Places> kept(squares.runs() > 1 ? strips : 0);
  parallel_for(std::ssize(kept), 1,
               [&](std::int64_t strip, std::int64_t /*end*/) { kept[strip] = filters_for(strip); });

  std::atomic<bool> is_finite = true;
  const std::int64_t grain = squares.runs() < free_threads() ? squares.runs() : 1;
  parallel_for(squares.runs(), grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t number = begin; number < end; ++number) {
      const SquareRun run = squares.run(number);
      const Places transformed = squares.gather<pixel_side>(pixels, run, input, window);
      parallel_for(strips, 1, [&](std::int64_t strip, std::int64_t next) {
        const Array part = output.slice(4, strip * widest_strip, next * widest_strip);
        const Places products =
            multiply_places(run, transformed, kept.empty() ? filters_for(strip) : kept[strip],
                            window[0].taps, from, part.size(4));
        if (!squares.scatter(run, products, part)) is_finite = false;
      });
    }
  });
  return is_finite;
}

/// The transpose of transform_filters(), from sums of [taps along the depth * channels out, some
/// channels in]. Returns whether all are finite.
bool untransform_filters(const Places& sums, const Array& weight) {
  const std::int64_t width = weight.size(1);
  const std::int64_t depth = weight.size(2);
  TapRows rows(depth * taps_in_plane * widest_strip);
  bool is_finite = true;
  in_vectors_for(width, [&]<int lanes>() {
    Vector<float, lanes> zeros{};
    for (std::int64_t out = 0, outs = weight.size(0), stride = weight.stride(0); out < outs;
         ++out) {
      for (std::int64_t tap = 0; tap < depth; ++tap) {
        zeros += transform<lanes, pixel_side>(
            filter_transposed, width, sums.row(tap * outs + out),
            tap_rows(&rows[tap * taps_in_plane * widest_strip], false))[0];
      }
      transpose(rows.data(), widest_strip, weight.data<float>() + out * stride,
                depth * taps_in_plane, depth * taps_in_plane, width);
    }
    is_finite = are_zeros(zeros);
  });
  return is_finite;
}

/// Sums what some runs contribute to the weight's gradient. Returns whether that is finite.
bool sum_runs(const Squares& squares, std::int64_t begin, std::int64_t end,
              const VolumeWindow& window, const Array& grad, const Array& input,
              const Array& weight) {
  const std::int64_t depth = window[0].taps;
  const std::int64_t outs = grad.size(4);
  std::vector<Places> sums(divide_up(input.size(4), widest_strip));
  std::atomic<bool> is_finite = true;
  for (std::int64_t number = begin; number < end; ++number) {
    const SquareRun run = squares.run(number);
    const Places of_input = squares.gather<pixel_side>(pixels, run, input, window);
    const Places of_grad =
        squares.gather<result_side>(results_transposed, run, grad, {{{.taps = 1}}});
    parallel_for(std::ssize(sums), 1, [&](std::int64_t strip, std::int64_t next) {
      const Array part = weight.slice(1, strip * widest_strip, next * widest_strip);
      if (number == begin) sums[strip] = Places(depth * outs, part.size(1));
      const bool adds = number > begin;
      for (int place = 0; place < places; ++place) {
        Prefetcher ahead = outs >= 128 ? of_grad.next_after(place) : Prefetcher();
        for (std::int64_t tap = 0; tap < depth; ++tap) {
          const Matrix<float> c = sums[strip][place].from(tap * outs, 0);
          multiply_block<float>(
              {of_grad[place].transposed(),
               Strips<float>::in_place(of_input[place].from(tap * run.sites, strip * widest_strip)),
               c, outs, part.size(1), run.rows(), adds ? c : Matrix<float>{}},
              std::exchange(ahead, {}));
        }
      }
      if (number + 1 == end && !untransform_filters(std::exchange(sums[strip], {}), part))
        is_finite = false;
    });
  }
  return is_finite;
}

}  // namespace

bool suits(const VolumeWindow& window, Dtype dtype, const Shape& weight, const Shape& output) {
  const auto is_dense = [](const WindowAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1;
  };
  if (dtype != Dtype::float32 || !std::ranges::all_of(window, is_dense) || window[1].taps != 3 ||
      window[2].taps != 3 || weight[0] % 8 != 0 || weight[1] % 8 != 0) {
    return false;
  }
  // Transforming the filters costs about as much as multiplying them by this many squares.
  constexpr std::int64_t squares_like_filters = 12;
  const std::int64_t squares =
      output[0] * output[1] * divide_up(output[2], result_side) * divide_up(output[3], result_side);
  return places * (squares + squares_like_filters) < taps_in_plane * output.slice(0, 4).numel();
}

bool forward(const VolumeWindow& window, const Array& input, const Array& weight,
             const Output& output) {
  return convolve(window, input, weight, false, output);
}

bool backward_input(const VolumeWindow& window, const Array& grad, const Array& weight,
                    const Output& output) {
  VolumeWindow transposed = window;
  for (WindowAxis& axis : transposed) axis.padding = axis.taps - 1 - axis.padding;
  return convolve(transposed, grad, weight, true, output);
}

bool backward_weight(const VolumeWindow& window, const Array& grad, const Array& input,
                     const Output& output) {
  const Squares squares(grad.shape(), longest_run_for(grad.size(4), input.size(4)));
  std::atomic<bool> is_finite = true;
  const auto sum_of = [&](std::int64_t begin, std::int64_t end, const Output& sum) {
    if (!sum_runs(squares, begin, end, window, grad, input, sum)) is_finite = false;
  };
  sum_parts(squares.runs(), sum_of, output);
  return is_finite;
}

}  // namespace lockstep::detail::cpu::winograd
