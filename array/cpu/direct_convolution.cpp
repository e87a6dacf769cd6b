// Direct convolution, as an implicit GEMM: the matrix of patches is never built.
//
// With the channels last, the taps in one row of the window are one run of memory, and the next
// output's run lies a fixed step further on. So a line of outputs is one batch-reduce GEMM, with a
// segment for each row of the window, which reads a padded copy of the input in place.
//
// The input's gradient is such a convolution of the output's gradient. With a stride of s, every
// s-th input is reached by the same taps, so each of those phases is a convolution of its own. The
// weight's gradient is the transposed patches times the output's gradient, with a segment for each
// line.
#include <algorithm>
#include <vector>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/convolution.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/tiles.h>

namespace lockstep::detail::cpu::direct {
namespace {

using Triple = std::array<std::int64_t, 3>;

/// Contiguous volumes with a border of zeros.
Array padded(const Array& volumes, const Triple& before, const Triple& after) {
  if (before == Triple{} && after == Triple{} && volumes.is_contiguous()) return volumes;
  Shape shape = volumes.shape();
  for (int axis = 0; axis < 3; ++axis) shape[1 + axis] += before[axis] + after[axis];
  Array result = Array::empty(shape, volumes.dtype());
  Array inside = result;
  for (int dim = 1; dim <= 3; ++dim) {
    const std::int64_t end = shape[dim] - after[dim - 1];
    CpuKernels().fill(0, Output(inside.slice(dim, 0, before[dim - 1])));
    CpuKernels().fill(0, Output(inside.slice(dim, end, shape[dim])));
    inside = inside.slice(dim, before[dim - 1], end);
  }
  CpuKernels().copy(volumes, Output(inside));
  return result;
}

Array dense_copy(const Array& array) {
  Output copy(Array::empty(array.shape(), array.dtype()));
  CpuKernels().copy(array, copy);
  return copy;
}

/// Along one axis, output i reads the source at i * step + the offset of each tap.
struct AxisTaps {
  std::vector<std::int64_t> numbers;  ///< In the window.
  std::vector<std::int64_t> offsets;  ///< Rising.
  std::int64_t step = 1;
};

AxisTaps forward_taps(const WindowAxis& axis) {
  AxisTaps taps{.step = axis.stride};
  for (std::int64_t tap = 0; tap < axis.taps; ++tap) {
    taps.numbers.push_back(tap);
    taps.offsets.push_back(tap * axis.dilation);
  }
  return taps;
}

/// The taps that reach every stride-th input from `phase` on, in a gradient padded by `before`.
AxisTaps backward_taps(const WindowAxis& axis, std::int64_t phase, std::int64_t before) {
  AxisTaps taps;
  for (std::int64_t tap = axis.taps; tap-- > 0;) {
    const std::int64_t start = phase + axis.padding - tap * axis.dilation;
    if (start % axis.stride != 0) continue;
    taps.numbers.push_back(tap);
    taps.offsets.push_back(before + start / axis.stride);
  }
  return taps;
}

/// Where the patches of a convolution lie in contiguous volumes. A patch is some runs of memory.
template <class T>
class Patches {
 public:
  Patches(const Array& source, const std::array<AxisTaps, 3>& taps, const Shape& output)
      : first_(source.data<T>()), output_(output), strides_(contiguous_strides(source.shape())) {
    const std::vector<std::int64_t>& across = taps[2].offsets;
    const bool is_one_run = across.back() - across.front() + 1 == std::ssize(across);
    run_length_ = source.size(4) * (is_one_run ? std::ssize(across) : 1);
    for (const std::int64_t z : taps[0].offsets) {
      for (const std::int64_t y : taps[1].offsets) {
        for (const std::int64_t x : std::span(across).first(is_one_run ? 1 : across.size())) {
          runs_.push_back(z * strides_[1] + y * strides_[2] + x * strides_[3]);
        }
      }
    }
    for (int axis = 0; axis < 3; ++axis) strides_[1 + axis] *= taps[axis].step;
  }

  /// [outputs in the line, the memory from their patches on].
  Matrix<T> of_line(std::int64_t line) const {
    return {first_ + offset_of_line(line, output_, strides_), strides_[3]};
  }
  std::span<const std::int64_t> runs() const { return runs_; }
  std::int64_t run_length() const { return run_length_; }

  /// Lines are counted through the batch, the depth and the height.
  static std::int64_t offset_of_line(std::int64_t line, const Shape& shape, const Shape& strides) {
    const std::int64_t plane = line / shape[2];
    return plane / shape[1] * strides[0] + plane % shape[1] * strides[1] +
           line % shape[2] * strides[2];
  }

 private:
  T* first_;
  Shape output_;
  Shape strides_;
  std::vector<std::int64_t> runs_;
  std::int64_t run_length_ = 0;
};

/// Cuts the outputs into chunks of up to `deepest_block`: several whole lines, or a part of one.
class Chunks {
 public:
  struct Chunk {
    std::int64_t line;
    std::int64_t lines;
    std::int64_t left;
    std::int64_t width;
  };

  Chunks(const Shape& output, std::int64_t fewest = 1)
      : lines_(output.slice(0, 3).numel()),
        width_(output[3]),
        piece_(even_size(width_, deepest_block)),
        together_(even_size(
            lines_, std::clamp<std::int64_t>(lines_ / fewest, 1, deepest_block / piece_))) {}

  std::int64_t count() const { return divide_up(lines_, together_) * divide_up(width_, piece_); }
  Chunk operator[](std::int64_t number) const {
    const std::int64_t line = number / divide_up(width_, piece_) * together_;
    const std::int64_t left = number % divide_up(width_, piece_) * piece_;
    return {line, std::min(together_, lines_ - line), left, std::min(piece_, width_ - left)};
  }

 private:
  std::int64_t lines_;
  std::int64_t width_;
  std::int64_t piece_;
  std::int64_t together_;
};

/// The filters of these taps as packed [taps * channels from, channels to].
template <class T>
Array pack_filters(const Array& filters, const std::array<AxisTaps, 3>& taps) {
  const std::int64_t from = filters.size(3);
  const std::int64_t to = filters.size(4);
  std::vector<Matrix<T>> matrices;
  for (const std::int64_t z : taps[0].numbers) {
    for (const std::int64_t y : taps[1].numbers) {
      for (const std::int64_t x : taps[2].numbers) {
        matrices.push_back(
            Matrices<T>(filters).at((z * filters.size(1) + y) * filters.size(2) + x));
      }
    }
  }
  const std::int64_t rows = std::ssize(matrices) * from;
  Array memory = Array::empty({Strips<T>::packed_size(rows, to)}, filters.dtype());
  const auto packed = Strips<T>::packed(memory.data<T>(), rows, to);
  parallel_for(std::ssize(matrices), grain_for(from * to),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t tap = begin; tap < end; ++tap)
                   pack_strips(matrices[tap], from, to, packed.from(tap * from, 0));
               });
  return memory;
}

/// `filters` is [depth, height, width, channels from, channels to].
template <class T>
void correlate(const Array& source, const std::array<AxisTaps, 3>& taps, const Array& filters,
               const Array& output) {
  const Shape shape = output.shape();
  const Shape strides = output.strides();
  const Patches<T> patches(source, taps, shape);
  const std::int64_t length = patches.run_length();
  const std::int64_t runs = std::ssize(patches.runs());
  const Array memory = pack_filters<T>(filters, taps);
  const auto packed = Strips<T>::packed(memory.data<T>(), runs * length, shape[4]);
  // A block of the filters is several whole runs, or a part of one.
  const std::int64_t depth = even_size(length, deepest_block);
  const std::int64_t together = even_size(runs, deepest_block / depth);
  const std::int64_t width = block_width<T>(depth * together);

  const auto add_block = [&](const Chunks::Chunk& chunk, std::int64_t column, std::int64_t run,
                             std::int64_t front) {
    for (std::int64_t line = chunk.line; line < chunk.line + chunk.lines; ++line) {
      const Matrix<T> results{output.data<T>() + Patches<T>::offset_of_line(line, shape, strides),
                              strides[3]};
      const Matrix<T> sums = results.from(chunk.left, column);
      multiply_block<T>({patches.of_line(line).from(chunk.left, front),
                         packed.from(run * length + front, column), sums, chunk.width,
                         std::min(width, shape[4] - column), std::min(depth, length - front),
                         run + front > 0 ? sums : Matrix<T>{},
                         patches.runs().subspan(run, std::min(together, runs - run))});
    }
  };
  // An output does not depend on the others in its chunk, so any chunks give the same bits.
  const Chunks chunks(shape, free_threads());
  parallel_for(chunks.count(), 1, [&](std::int64_t number, std::int64_t /*end*/) {
    for (std::int64_t column = 0; column < shape[4]; column += width) {
      for (std::int64_t run = 0; run < runs; run += together) {
        for (std::int64_t front = 0; front < length; front += depth)
          add_block(chunks[number], column, run, front);
      }
    }
  });
}

/// `grad` is contiguous, and `sums` is [the elements of a patch, channels out].
template <class T>
void add_chunk_to_filters(const Patches<T>& patches, const Chunks::Chunk& chunk, const Array& grad,
                          Matrix<T> sums, bool is_first) {
  const std::int64_t pixels = chunk.lines * chunk.width;
  const std::int64_t channels = grad.size(4);
  const Matrix<T> rows{grad.data<T>() + chunk.line * grad.size(3) * channels, channels};
  const Array memory = Array::empty({Strips<T>::packed_size(pixels, channels)}, grad.dtype());
  const auto packed = Strips<T>::packed(memory.data<T>(), pixels, channels);
  pack_strips(rows.from(chunk.left, 0), pixels, channels, packed);

  const Matrix<T> first_line = patches.of_line(chunk.line);
  std::vector<std::int64_t> lines(chunk.lines);
  for (std::int64_t i = 0; i < chunk.lines; ++i)
    lines[i] = patches.of_line(chunk.line + i).first - first_line.first;
  const std::int64_t width = block_width<T>(pixels);
  const std::int64_t runs = std::ssize(patches.runs());
  parallel_for(divide_up(channels, width) * runs, 1, [&](std::int64_t item, std::int64_t /*end*/) {
    const std::int64_t column = item / runs * width;
    const Matrix<T> c = sums.from(item % runs * patches.run_length(), column);
    multiply_block<T>({first_line.from(chunk.left, patches.runs()[item % runs]).transposed(),
                       packed.from(0, column), c, patches.run_length(),
                       std::min(width, channels - column), chunk.width, is_first ? Matrix<T>{} : c,
                       lines});
  });
}

Triple padding_of(const VolumeWindow& window) {
  return {window[0].padding, window[1].padding, window[2].padding};
}

std::array<AxisTaps, 3> forward_taps(const VolumeWindow& window) {
  return {forward_taps(window[0]), forward_taps(window[1]), forward_taps(window[2])};
}

/// [depth, height, width, channels in, channels out], in which the channels out are contiguous.
Array filters_of(const Array& weight) {
  return dense_copy(weight.permute({1, 2, 3, 4, 0})).permute({1, 2, 3, 0, 4});
}

}  // namespace

void forward(const VolumeWindow& window, const Array& input, const Array& weight,
             const Output& output) {
  const Array source = padded(input, padding_of(window), padding_of(window));
  for_real(input.dtype(), [&]<class T>() {
    correlate<T>(source, forward_taps(window), filters_of(weight), output);
  });
}

void backward_input(const VolumeWindow& window, const Array& grad, const Array& weight,
                    const Output& output) {
  Triple before{};
  Triple after{};
  Triple phases{};
  for (int axis = 0; axis < 3; ++axis) {
    const auto [taps, stride, padding, dilation] = window[axis];
    const std::int64_t size = output.size(1 + axis);
    before[axis] = std::max<std::int64_t>((taps - 1) * dilation - padding, 0) / stride;
    after[axis] =
        std::max<std::int64_t>((size - 1 + padding) / stride + 1 - grad.size(1 + axis), 0);
    phases[axis] = std::min(stride, size);
  }
  const Array source = padded(grad, before, after);
  const Array filters = filters_of(weight).transpose(3, 4);
  for (std::int64_t number = 0; number < phases[0] * phases[1] * phases[2]; ++number) {
    const Triple phase{number / phases[2] / phases[1], number / phases[2] % phases[1],
                       number % phases[2]};
    std::array<AxisTaps, 3> taps;
    Array part = output;
    for (int axis = 0; axis < 3; ++axis) {
      taps[axis] = backward_taps(window[axis], phase[axis], before[axis]);
      part = part.slice(1 + axis, phase[axis], INT64_MAX, window[axis].stride);
    }
    if (std::ranges::any_of(taps, [](const AxisTaps& each) { return each.numbers.empty(); })) {
      CpuKernels().fill(0, Output(part));
    } else {
      for_real(grad.dtype(), [&]<class T>() { correlate<T>(source, taps, filters, part); });
    }
  }
}

void backward_weight(const VolumeWindow& window, const Array& grad, const Array& input,
                     const Output& output) {
  const Array source = padded(input, padding_of(window), padding_of(window));
  const Array rows = padded(grad, {}, {});
  const Output filters(Array::empty(output.permute({2, 3, 4, 1, 0}).shape(), output.dtype()));
  const Chunks chunks(grad.shape());
  for_real(grad.dtype(), [&]<class T>() {
    const Patches<T> patches(source, forward_taps(window), grad.shape());
    const auto sum_of = [&](std::int64_t begin, std::int64_t end, const Output& sum) {
      for (std::int64_t number = begin; number < end; ++number) {
        add_chunk_to_filters(patches, chunks[number], rows, {sum.data<T>(), grad.size(4)},
                             number == begin);
      }
    };
    sum_parts(chunks.count(), sum_of, filters);
  });
  // Two copies, since the second is then a plain transpose.
  CpuKernels().copy(dense_copy(filters.permute({3, 0, 1, 2, 4})).permute({4, 0, 1, 2, 3}), output);
}

}  // namespace lockstep::detail::cpu::direct
