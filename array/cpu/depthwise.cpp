// Direct depthwise convolution. Channels lie last in memory, so the inner loops run over them.
#include <array>
#include <map>
#include <span>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

/// One term of a sum: the offsets of a pixel in its image, and of a tap in the filters, which are
/// [height, width, channels].
struct TapLink {
  std::int64_t pixel;
  std::int64_t tap;
};

/// For each row, or each column, of the result: its terms along that axis.
using AxisLinks = std::vector<std::vector<TapLink>>;

/// The result is the convolution's output, or if `is_backward` its input.
std::array<AxisLinks, 2> links_of(const Window& window, const Shape& input, const Shape& output,
                                  bool is_backward) {
  const Shape strides = contiguous_strides(is_backward ? output : input);
  std::array<AxisLinks, 2> links;
  for (std::size_t axis = 0; axis < 2; ++axis) {
    links[axis].resize((is_backward ? input : output)[1 + axis]);
    const std::int64_t tap_stride = input[3] * (axis == 0 ? window.size[1] : 1);
    for (std::int64_t out = 0; out < output[1 + axis]; ++out) {
      for (std::int64_t tap = 0; tap < window.size[axis]; ++tap) {
        const std::int64_t in =
            out * window.stride[axis] - window.padding[axis] + tap * window.dilation[axis];
        if (in < 0 || in >= input[1 + axis]) continue;
        links[axis][is_backward ? in : out].push_back(
            {(is_backward ? out : in) * strides[1 + axis], tap * tap_stride});
      }
    }
  }
  return links;
}

/// Some adjacent channels, whose sums stay in `count` vector registers.
template <class T, int lanes, int count>
struct ChannelBlock {
  static constexpr std::int64_t width = std::int64_t{lanes} * count;

  /// sums[i] += a[i] b[i]
  void add_products(const T* a, const T* b) {
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i)
      sums[i] += vector_at<lanes>(a + i * lanes).lanes * vector_at<lanes>(b + i * lanes).lanes;
  }
  /// The loops read several lines of an image by turns, which the processor does not foresee.
  void prefetch_beyond(const T* place) const {
    constexpr std::int64_t distance = 4096 / sizeof(T);
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i) __builtin_prefetch(place + distance + i * lanes);
  }
  void store(T* to) const {
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i) vector_at<lanes>(to + i * lanes).lanes = sums[i];
  }

  std::array<Vector<T, lanes>, count> sums{};
};

/// Calls visit(zeros, first) for blocks that cover the channels from `first` on, the widest first.
template <class T, int lanes, int count = 3, class Visit>
void for_each_channel_block(std::int64_t first, std::int64_t channels, const Visit& visit) {
  using Zeros = ChannelBlock<T, lanes, count>;
  for (; first + Zeros::width <= channels; first += Zeros::width) visit(Zeros(), first);
  if constexpr (count > 1) {
    for_each_channel_block<T, lanes, count - 1>(first, channels, visit);
  } else if constexpr (lanes > 1) {
    for_each_channel_block<T, lanes / 2, 1>(first, channels, visit);
  }
}

/// Calls body<lanes>(item) for each item, on threads, with the lanes of the widest vectors.
template <class T, class Body>
void for_each_item_in_vectors(std::int64_t count, std::int64_t elements, const Body& body) {
  parallel_for(count, grain_for(elements), [&](std::int64_t begin, std::int64_t end) {
    const auto run = [&]<int bytes>() {
      vectorized_for<bytes>([body, begin, end] {
        for (std::int64_t item = begin; item < end; ++item)
          body.template operator()<bytes / sizeof(T)>(item);
      });
    };
    if (widest_vectors() == Vectors::avx512) return run.template operator()<64>();
    run.template operator()<32>();
  });
}

/// Adjacent pixels of the result that have the same taps share the loads of the filters.
constexpr int pixels_together = 4;

/// For each column of the result, whether it is the first of that many with the same taps.
std::vector<bool> leaders_of(const AxisLinks& columns) {
  std::vector<bool> leads(columns.size());
  for (std::size_t column = 0, alike = 0; column < columns.size(); ++column) {
    const bool goes_on = column > 0 && std::ranges::equal(columns[column], columns[column - 1], {},
                                                          &TapLink::tap, &TapLink::tap);
    alike = goes_on ? alike + 1 : 1;
    if (alike >= pixels_together) leads[column + 1 - pixels_together] = true;
  }
  return leads;
}

/// Sums `count` pixels of one line of the result, from `pixels` on. `columns` has their links.
template <int count, int lanes, class T>
void sum_pixels(const T* image, const T* taps, std::span<const TapLink> rows,
                const std::vector<TapLink>* columns, std::int64_t channels, T* pixels) {
  for_each_channel_block<T, lanes>(0, channels, [=](auto zeros, std::int64_t first) {
    std::array<decltype(zeros), count> blocks{};
    const T* latest = image;
    for (std::size_t link = 0; link < columns[0].size(); ++link) {
      for (const TapLink row : rows) {
        const T* filters = taps + row.tap + columns[0][link].tap + first;
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) {
          latest = image + row.pixel + columns[i][link].pixel + first;
          blocks[i].add_products(latest, filters);
        }
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      zeros.prefetch_beyond(latest + i * channels);
      zeros.prefetch_beyond(pixels + i * channels + first);
      blocks[i].store(pixels + i * channels + first);
    }
  });
}

template <class T>
void sum_linked(const std::array<AxisLinks, 2>& links, const Array& source, const Array& filters,
                const Output& result) {
  const Images<T> from(source);
  const Images<T> to(result);
  const std::vector<bool> leads = leaders_of(links[1]);
  const auto sum_line = [=, &links, &leads,
                         taps = filters.data<T>()]<int lanes>(std::int64_t line) {
    const T* image = from.pixel(line / to.height, 0, 0);
    const std::span rows(links[0][line % to.height]);
    for (std::int64_t x = 0; x < to.width; x += leads[x] ? pixels_together : 1) {
      T* pixels = to.first + (line * to.width + x) * to.channels;
      if (leads[x]) {
        sum_pixels<pixels_together, lanes>(image, taps, rows, &links[1][x], to.channels, pixels);
      } else {
        sum_pixels<1, lanes>(image, taps, rows, &links[1][x], to.channels, pixels);
      }
    }
  };
  for_each_item_in_vectors<T>(to.count * to.height, to.width * to.channels, sum_line);
}

template <bool is_backward>
void depthwise(const Window& window, const Array& source, const Array& filters,
               const Output& result) {
  const auto links = links_of(window, (is_backward ? result : source).shape(),
                              (is_backward ? source : result).shape(), is_backward);
  for_real(source.dtype(), [&]<class T>() { sum_linked<T>(links, source, filters, result); });
}

/// The terms of one column of the filters: a pixel of the input and one of the output, as offsets
/// in their lines. There are so few that their sum needs no wider type.
struct TapRun {
  static constexpr std::size_t longest = 256;

  std::int64_t tap;
  std::vector<std::array<std::int64_t, 2>> pixels;
};

std::vector<TapRun> runs_of(const AxisLinks& columns, std::int64_t channels) {
  std::vector<TapRun> runs;
  std::map<std::int64_t, std::size_t> latest;
  for (std::int64_t out = 0; out < std::ssize(columns); ++out) {
    for (const auto [pixel, tap] : columns[out]) {
      std::size_t& run = latest.try_emplace(tap, runs.size()).first->second;
      if (run < runs.size() && runs[run].pixels.size() == TapRun::longest) run = runs.size();
      if (run == runs.size()) runs.push_back({tap});
      runs[run].pixels.push_back({pixel, out * channels});
    }
  }
  return runs;
}

/// Each image has a row of `shares`, so that threads do not change the order.
template <class T>
void sum_filter_shares(const std::array<AxisLinks, 2>& links, const Images<T>& in,
                       const Images<T>& out, const Output& shares) {
  const std::vector<TapRun> runs = runs_of(links[1], out.channels);
  const auto sum_image = [=, &links, &runs, size = shares.size(2),
                          all = shares.data<double>()]<int lanes>(std::int64_t image) {
    for (std::int64_t line = 0; line < out.height; ++line) {
      for_each_channel_block<T, lanes>(0, in.channels, [&](auto zeros, std::int64_t first) {
        const T* grads = out.pixel(image, line, 0) + first;
        for (const TapLink row : links[0][line]) {
          const T* values = in.pixel(image, 0, 0) + row.pixel + first;
          for (const TapRun& run : runs) {
            auto block = zeros;
            for (const auto [from, to] : run.pixels) block.add_products(values + from, grads + to);
            std::array<T, decltype(block)::width> sums;
            block.store(sums.data());
            move_to_totals(sums.data(), all + image * size + row.tap + run.tap + first,
                           block.width);
          }
        }
      });
    }
  };
  for_each_item_in_vectors<T>(out.count, out.elements(), sum_image);
}

void depthwise_backward_weight(const Window& window, const Array& images, const Array& results,
                               const Output& filters) {
  const Output shares(Array::empty({1, images.size(0), filters.numel()}, Dtype::float64));
  CpuKernels().fill(0, shares);
  const auto links = links_of(window, images.shape(), results.shape(), false);
  for_real(images.dtype(), [&]<class T>() {
    sum_filter_shares(links, Images<T>(images), Images<T>(results), shares);
  });
  const Output sums(Array::empty(filters.shape(), shares.dtype()));
  CpuKernels().reduce(Reduce::sum, shares, sums);
  CpuKernels().copy(sums, filters);
}

bool is_depthwise(const ConvolutionParams& params) {
  return params.input.size() == 4 && params.groups > 1 && params.weight[0] == params.groups &&
         params.weight[1] == 1;
}

/// Runs depthwise() on `images`, for a result of `shape`.
std::optional<Array> apply_depthwise(const char* op, decltype(&depthwise<false>) kernel,
                                     const ConvolutionParams& params, const Array& images,
                                     const Array& weight, const Shape& shape) {
  if (!is_depthwise(params)) return std::nullopt;
  const Dtype dtype = params.tap_sum_dtype(images.dtype());
  const Array result = Array::empty(with_channels_last(shape), dtype, images.device());
  launch(op, kernel, params.window, channels_last(images.to(dtype)),
         weight.to(dtype).select(1, 0).permute({1, 2, 0}).contiguous(), Output(result));
  return channels_first(result).to(images.dtype());
}

}  // namespace

void offer_depthwise(OpKernels& kernels) {
  kernels.convolution.offer(
      [](const char* op, const ConvolutionParams& params, const Array& input, const Array& weight) {
        return apply_depthwise(op, depthwise<false>, params, input, weight, params.output);
      });
  kernels.convolution_backward_input.offer(
      [](const char* op, const ConvolutionParams& params, const Array& grad, const Array& weight) {
        return apply_depthwise(op, depthwise<true>, params, grad, weight, params.input);
      });
  kernels.convolution_backward_weight.offer([](const char* op, const ConvolutionParams& params,
                                               const Array& grad,
                                               const Array& input) -> std::optional<Array> {
    if (!is_depthwise(params)) return std::nullopt;
    const Array filters =
        empty_beside(grad, {1, params.weight[2], params.weight[3], params.groups});
    launch(op, depthwise_backward_weight, params.window, channels_last(input), channels_last(grad),
           Output(filters));
    return filters.permute({3, 0, 1, 2});
  });
}

}  // namespace lockstep::detail::cpu
