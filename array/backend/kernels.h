// The primitive kernels, which every device must provide. op_kernels.h has the optional ones.
//
// Callers check shapes and dtypes; kernels trust them. "Real" means float32 or float64. A result
// never depends on the number of threads, apart from oneDNN's GEMM (see cpu::FixedSums).
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include <lockstep/array/array.h>
#include <lockstep/array/backend/functors.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/core/philox.h>

namespace lockstep::detail {

/// An array that a kernel writes to.
struct Output : Array {
  explicit Output(Array array) : Array(std::move(array)) {}
};

enum class Reduce {
  sum,
  max,
  min,
  argmax,
  argmin,
  // These two take floating-point values and work in float64, where a float32 squared is finite.
  sum_of_squares,
  squared_deviations,  ///< The sum of the squares of the distances from the mean.
};

enum class Write { overwrite, accumulate };

enum class Softmax {
  plain,
  log,
  masked,  ///< As plain, but a row of nothing but minus infinity gives zeros rather than NaN.
};

struct Distribution {
  enum class Kind {
    uniform,    ///< From `a` up to `b`.
    normal,     ///< With mean `a` and standard deviation `b`.
    bernoulli,  ///< `b` with probability `a`, and otherwise 0.
  };
  Kind kind;
  double a;
  double b;
};

struct SgdStep {
  double lr;
  double momentum;
  double weight_decay;
  bool nesterov;
};

struct AdamStep {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double coupled_decay;    ///< Added to the gradient, as in Adam.
  double decoupled_decay;  ///< Shrinks the weight, as in AdamW.
  std::int64_t number;     ///< The step count, from 1.
};

/// How a window slides over the height and the width of an image.
struct Window {
  using Pair = std::array<std::int64_t, 2>;
  Pair size;
  Pair stride;
  Pair padding;
  Pair dilation;
};

struct Pooling {
  Window window;       ///< With no dilation.
  bool adaptive;       ///< Ignore `window`, and cover the image evenly.
  bool count_padding;  ///< Whether padding counts in the divisor of an average.
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // Element-wise: arrays of one shape, with any strides and dtypes.
  virtual void copy(const Array& source, const Output&) const = 0;
  virtual void fill(double value, const Output&) const = 0;
  /// Converts the operands that the functor takes to `compute`, and its result from that.
  /// On a GPU, an operand may be a scalar on "cpu", which becomes an argument of the kernel.
  virtual void map(Functor, Dtype compute, const Array& a, const Array& b, const Array& c,
                   const Output&) const = 0;

  // Sequences and random numbers, into contiguous memory.
  virtual void iota(const Output& int64s) const = 0;
  virtual void random(const Draw&, const Distribution&, const Output& reals) const = 0;
  virtual void random_integers(const Draw&, std::int64_t low, std::uint64_t count,
                               const Output& int64s) const = 0;

  /// Contiguous [outer, n, inner] of any dtype, to [outer, inner]. The output is int64 for an
  /// index, float64 for squares, and otherwise of the input's compute_dtype().
  virtual void reduce(Reduce, const Array&, const Output&) const = 0;

  /// [..., m, k] times [..., k, n], of one floating-point dtype; 16-bit ones are summed in float32.
  /// Each matrix has unit stride along one of its dimensions, and the output's along its last.
  /// See OpKernels::has_widening_gemm for an output of another dtype.
  virtual void gemm(const Array& a, const Array& b, Write, const Output&) const = 0;

  /// out[i][j] = source[index[i][j]][j], for `dim` 0. `op` is named if an index is out of range.
  virtual void take(const char* op, const Array& source, int dim, const Array& index,
                    const Output&) const = 0;
  /// out[index[i][j]][j] += source[i][j], for `dim` 0, always in the same order. Real or int64.
  virtual void scatter_add(const char* op, const Array& source, int dim, const Array& index,
                           const Output&) const = 0;

  // Along the last dimension of contiguous reals. The output may be an input.
  virtual void softmax(Softmax, const Array&, const Output&) const = 0;
  virtual void softmax_backward(Softmax, const Array& grad, const Array& result,
                                const Output&) const = 0;

  // Fused optimizer steps, over contiguous reals. `velocity` is undefined without momentum.
  virtual void sgd(const SgdStep&, const Array& grad, const Output& velocity,
                   const Output& weight) const = 0;
  virtual void adam(const AdamStep&, const Array& grad, const Output& mean, const Output& square,
                    const Output& weight) const = 0;

  // The two passes of batch norm, for contiguous real x [rows, n] and vectors of n. d is x -
  // centre.
  /// [2, n]: the sums over rows of y, and of y d. An undefined y stands for d.
  virtual void batch_norm_sums(const Array& x, const Array& centre, const Array& y,
                               const Output&) const = 0;
  /// d scale + shift, plus y y_scale if y is defined. The output may be y.
  virtual void batch_norm_affine(const Array& x, const Array& centre, const Array& scale,
                                 const Array& shift, const Array& y, const Array& y_scale,
                                 const Output&) const = 0;

  // Real images [n, height, width, channels], contiguous unless said otherwise.
  /// Patches are [n, out height, out width, window height, window width, channels], with 0 for
  /// padding. The images may be a slice of the channels of contiguous ones.
  virtual void im2col(const Window&, const Array& images, const Output& patches) const = 0;
  /// The transpose of im2col(): each pixel is the sum of its copies.
  virtual void col2im(const Window&, const Array& patches, const Output& images) const = 0;
  /// `indices` (int64) gets row * width + column of each maximum.
  virtual void max_pool(const Pooling&, const Array& images, const Output& indices,
                        const Output&) const = 0;
  virtual void average_pool(const Pooling&, const Array& images, const Output&) const = 0;
  virtual void average_pool_backward(const Pooling&, const Array& pooled,
                                     const Output& images) const = 0;
};

// Between PyTorch's [n, channels, height, width] and the kernels' [n, height, width, channels], for
// an Array or a Tensor. channels_last() copies unless the channels already lie last in memory.
inline Shape with_channels_last(const Shape& images) {
  return {images[0], images[2], images[3], images[1]};
}
template <class Values>
Values channels_last(const Values& images) {
  return images.permute({0, 2, 3, 1}).contiguous();
}
template <class Values>
Values channels_first(const Values& images) {
  return images.permute({0, 3, 1, 2});
}

/// A kernel's view of [n, height, width, ...]. All that follows the width counts as channels, and
/// is contiguous.
template <class T>
struct Images {
  explicit Images(const Array& array)
      : first(array.data<T>()),
        count(array.size(0)),
        height(array.size(1)),
        width(array.size(2)),
        channels(array.shape().slice(3, array.dim()).numel()),
        image_stride(array.stride(0)),
        row_stride(array.stride(1)),
        pixel_stride(array.stride(2)) {}

  constexpr T* pixel(std::int64_t image, std::int64_t row, std::int64_t column) const {
    return first + image * image_stride + row * row_stride + column * pixel_stride;
  }
  /// The elements in one image.
  constexpr std::int64_t elements() const { return height * width * channels; }

  T* first;
  std::int64_t count;
  std::int64_t height;
  std::int64_t width;
  std::int64_t channels;
  std::int64_t image_stride;
  std::int64_t row_stride;
  std::int64_t pixel_stride;
};

/// The rows, or the columns, that one window of a pooling covers.
struct WindowRange {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t counted;  ///< Its length in the divisor of an average, which may include padding.
};

constexpr WindowRange window_range(const Pooling& pooling, std::size_t axis, std::int64_t place,
                                   std::int64_t size, std::int64_t pooled_size) {
  if (pooling.adaptive) {
    const std::int64_t begin = place * size / pooled_size;
    const std::int64_t end = divide_up((place + 1) * size, pooled_size);
    return {begin, end, end - begin};
  }
  const Window& window = pooling.window;
  const std::int64_t start = place * window.stride[axis] - window.padding[axis];
  const std::int64_t begin = std::max<std::int64_t>(start, 0);
  const std::int64_t end = std::min(start + window.size[axis], size);
  // With ceil_mode, the last window may reach past the padding too.
  const std::int64_t padded = std::min(window.size[axis], size + window.padding[axis] - start);
  return {begin, end, pooling.count_padding ? padded : end - begin};
}

}  // namespace lockstep::detail
