// Op kernels: the optional kernels, each named after the op that it computes.
//
// Each has a composite default, which is built from the primitives in kernels.h and so runs on any
// device. A device may offer its own version of any one of them, and that version may decline a
// call, as cuDNN would for a shape that it does not support. The composite then takes the call.
//
// Unlike a primitive, an op kernel runs on the calling thread. It allocates its results, in any
// layout, and enqueues the work. `op` is the name that its errors begin with.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <type_traits>
#include <vector>

#include <lockstep/array/backend/kernels.h>

namespace lockstep::detail {

/// The result of a forward kernel, and an array that its backward kernel needs.
struct Forward {
  Array output;
  Array saved;
};

struct ConvolutionParams {
  /// The dtype in which to add one term for each tap of the window to a single accumulator.
  Dtype tap_sum_dtype(Dtype operands) const;
  /// Whether a padded copy of the input would be of about the input's own size.
  bool has_modest_padding() const;

  Window window;
  std::int64_t groups;
  Shape input;   ///< [n, channels in, height, width]
  Shape weight;  ///< [channels out, channels in / groups, height, width]
  Shape output;  ///< [n, channels out, height, width]
  /// With OpKernels::convolves_volumes, the shapes may have a depth before the height. This is the
  /// window along it, as axis 0.
  Window depth{{1, 1}, {1, 1}, {0, 0}, {1, 1}};
};

struct AttentionParams {
  bool causal;
  double scale;
};

struct AttentionGrads {
  Array query;
  Array key;
  Array value;
};

struct LayerNormParams {
  double eps;
  bool centred;  ///< False for RMS norm, which does not subtract the mean.
};

struct GroupNormParams {
  std::int64_t groups;
  double eps;
};

struct BatchNormForward {
  Array output;
  Array mean;
  Array variance;  ///< Biased.
  Array inverse_deviation;
};

struct AffineGrads {
  Array weight;
  Array bias;
};

struct GroupNormGrads {
  Array input;
  AffineGrads affine;
};

struct LstmStates {
  Array hidden;
  Array memory;
};

struct LstmGrads {
  Array terms;
  Array memory;
};

/// The log-probabilities are scores - normalizers[..., 0] - normalizers[..., 1], or the scores
/// themselves if there are no normalizers. Neither shares memory with the logits.
struct CrossEntropyForward {
  Array losses;
  Array scores;
  Array normalizers;
};

/// The arguments of Kernels::sgd.
struct SgdJob {
  SgdStep step;
  Array grad;
  Output velocity;
  Output weight;
};

/// The arguments of Kernels::adam.
struct AdamJob {
  AdamStep step;
  Array grad;
  Output mean;
  Output square;
  Output weight;
};

enum class Order { ascending, descending };
enum class Direction { forward, inverse };
enum class Triangle { lower, upper };

/// A discrete Fourier transform along one dimension. Complex values are pairs along the last one.
/// As a map of reals, its transpose is one too: in the other direction, with the two sides swapped.
struct FftParams {
  /// For one frequency of the complex side, or of the result if both sides are complex.
  double factor(std::int64_t frequency) const {
    return counts_mirror_images && frequency > 0 && 2 * frequency < length ? 2 * scale : scale;
  }

  int dim;
  Direction direction;
  std::int64_t length;  ///< A shorter input is padded with zeros.
  std::int64_t kept;    ///< How many results, from the first on.
  bool is_input_real = false;
  bool is_output_real = false;  ///< Only the real parts are kept.
  /// The complex side is half of a symmetric spectrum, so a frequency with a mirror image counts
  /// twice.
  bool counts_mirror_images = false;
  double scale = 1;
};

/// How scatter_reduce combines the values that meet in one element.
enum class Combine { max, min, product };

/// The defaults. Their signatures and comments are the contract for a device's own versions too.
namespace composite {

/// a b + bias, for [m, k], [k, n] and [n] of one floating-point dtype.
Array linear(const char* op, const Array& a, const Array& b, const Array& bias);

/// Adds the squares of a contiguous floating-point vector to a float64 scalar.
void add_sum_of_squares(const char* op, const Array& values, const Output& total);

/// As Kernels::scatter_add, but it converts `source`, and a long sum of float32 stays accurate.
void scatter_add(const char* op, const Array& source, int dim, const Array& index, const Output&);

/// A sparse matrix of `height` rows times each matrix of a batch, in float32 or float64. The sparse
/// one is three vectors that list its entries, with valid places and rising `rows`.
Array sparse_product(const char* op, std::int64_t height, const Array& rows, const Array& columns,
                     const Array& weights, const Array& matrices);

/// A copy of matrices with zeros on one side of a diagonal, which lies no further out than their
/// corners.
Array triangle(const char* op, Triangle kept, std::int64_t diagonal, const Array& matrices);

// Multi-tensor kernels, like PyTorch's foreach ops: each does what a loop over its list would do.
// dispatch() does not look into a list, so the caller gives each item to prepare_launch().
void foreach_sgd(const char* op, std::span<const SgdJob>);
void foreach_adam(const char* op, std::span<const AdamJob>);
void foreach_sum_of_squares(const char* op, std::span<const Array> values, const Output& total);
/// Multiplies floating-point arrays by a float64 scalar.
void foreach_scale(const char* op, std::span<const Array> values, const Array& factor);

// The arrays have the shapes in ConvolutionParams, with any strides.
Array convolution(const char* op, const ConvolutionParams&, const Array& input,
                  const Array& weight);
Array convolution_backward_input(const char* op, const ConvolutionParams&, const Array& grad,
                                 const Array& weight);
Array convolution_backward_weight(const char* op, const ConvolutionParams&, const Array& grad,
                                  const Array& input);

/// For contiguous [n, height, width, channels]. It saves the index of each maximum, as integers
/// that hold row * width + column.
Forward max_pool(const char* op, const Pooling&, const Array& images, const Shape& output);
Array max_pool_backward(const char* op, const Pooling&, const Array& grad, const Array& indices,
                        const Shape& images);

/// For [..., length, width] of one batch shape. `mask` is [..., queries, keys], and is boolean,
/// added to the scores, or undefined. It may save anything, such as each row's log-sum-exp.
Forward attention(const char* op, const AttentionParams&, const Array& query, const Array& key,
                  const Array& value, const Array& mask);
AttentionGrads attention_backward(const char* op, const AttentionParams&, const Array& grad,
                                  const Array& query, const Array& key, const Array& value,
                                  const Array& mask, const Array& saved);

/// The losses [..., 1], in float32 or float64, for logits [..., classes] and int64 labels [..., 1].
CrossEntropyForward cross_entropy(const char* op, const Array& logits, const Array& labels);
Array cross_entropy_backward(const char* op, const Array& grad, const Array& scores,
                             const Array& normalizers, const Array& labels);

// The two norms take contiguous arrays. `weight` and `bias` may be undefined. An Output is
// undefined if that gradient is not wanted.

/// Normalises each row of [rows, n]. It saves [rows, 2]: the mean, and 1 / standard deviation.
Forward layer_norm(const char* op, const LayerNormParams&, const Array& input, const Array& weight,
                   const Array& bias);
/// Returns the gradient of the input.
Array layer_norm_backward(const char* op, const LayerNormParams&, const Array& grad,
                          const Array& input, const Array& weight, const Array& statistics,
                          const Output& weight_grad, const Output& bias_grad);

/// Normalises each column of [rows, channels]. Only the input and its gradient may be 16-bit, and
/// only for a device's own version, which must then not decline.
BatchNormForward batch_norm(const char* op, double eps, const Array& input, const Array& weight,
                            const Array& bias);
/// `input_grad` may be the same memory as `grad`.
AffineGrads batch_norm_backward(const char* op, const Array& grad, const Array& input,
                                const Array& weight, const Array& mean,
                                const Array& inverse_deviation, const Output& input_grad);

/// For float32 or float64 [n, channels, positions] with any strides. It saves [n groups, 2], as
/// layer norm does.
Forward group_norm(const char* op, const GroupNormParams&, const Array& input, const Array& weight,
                   const Array& bias);
GroupNormGrads group_norm_backward(const char* op, const GroupNormParams&, const Array& grad,
                                   const Array& input, const Array& weight,
                                   const Array& statistics);

/// The next states, for contiguous arrays of float32 or float64. `memory` is [n, width], and
/// `terms` is [n, 4 width]: those of the input, forget, cell and output gates.
LstmStates lstm_cell(const char* op, const Array& terms, const Array& memory);
LstmGrads lstm_cell_backward(const char* op, const Array& hidden_grad, const Array& memory_grad,
                             const Array& terms, const Array& memory);

// The defaults of the rest run on the host. They take arrays with any strides, of float32, float64
// or int64.

/// The int64 places of the first `count` elements of each last dimension, in a stable sort. NaN is
/// the largest value.
Array sort(const char* op, const Array&, Order, std::int64_t count);
/// The inclusive prefix sums along the last dimension.
Array cumsum(const char* op, const Array&);
/// A copy of `input` [..., n], into which each of `source` [..., m] is combined at its `index`.
Array scatter_reduce(const char* op, Combine, const Array& input, const Array& index,
                     const Array& source);
/// The row-major places of the elements of a boolean array that are true, as [count, dimensions].
Array nonzero(const char* op, const Array&);
Array fft(const char* op, const FftParams&, const Array&);

}  // namespace composite

/// One op kernel of one device: the versions that the device offers, and the default.
template <auto fallback>
class OpKernel;

template <class Result, class... Parameters, Result (*fallback)(Parameters...)>
class OpKernel<fallback> {
 public:
  /// A version declines by returning std::nullopt, or false if the kernel has no result.
  using Answer = std::conditional_t<std::is_void_v<Result>, bool, std::optional<Result>>;

  using Version = std::function<Answer(Parameters...)>;

  /// The latest offer is asked first. Make offers before the device is given any work.
  void offer(Version version) { offers_.insert(offers_.begin(), std::move(version)); }

  Result operator()(Parameters... arguments) const {
    for (const auto& version : offers_) {
      Answer answer = version(arguments...);
      if constexpr (std::is_void_v<Result>) {
        if (answer) return;
      } else {
        if (answer) return *std::move(answer);
      }
    }
    return fallback(arguments...);
  }

 private:
  std::vector<Version> offers_;
};

/// The ops that widen 16-bit floats to float32 before they call a kernel, unless the device says
/// otherwise. Products, reductions and element-wise ops never widen their operands.
enum class OpFamily {
  attention,
  batch_norm,
  convolution,
  cross_entropy,
  layer_norm,
  pooling,
  softmax
};

/// One device's op kernels. Call one with dispatch(), from backend.h.
struct OpKernels {
  OpKernel<composite::linear> linear;
  OpKernel<composite::add_sum_of_squares> add_sum_of_squares;
  OpKernel<composite::scatter_add> scatter_add;
  OpKernel<composite::sparse_product> sparse_product;
  OpKernel<composite::triangle> triangle;
  OpKernel<composite::foreach_sgd> foreach_sgd;
  OpKernel<composite::foreach_adam> foreach_adam;
  OpKernel<composite::foreach_sum_of_squares> foreach_sum_of_squares;
  OpKernel<composite::foreach_scale> foreach_scale;
  OpKernel<composite::convolution> convolution;
  OpKernel<composite::convolution_backward_input> convolution_backward_input;
  OpKernel<composite::convolution_backward_weight> convolution_backward_weight;
  OpKernel<composite::max_pool> max_pool;
  OpKernel<composite::max_pool_backward> max_pool_backward;
  OpKernel<composite::attention> attention;
  OpKernel<composite::attention_backward> attention_backward;
  OpKernel<composite::cross_entropy> cross_entropy;
  OpKernel<composite::cross_entropy_backward> cross_entropy_backward;
  OpKernel<composite::layer_norm> layer_norm;
  OpKernel<composite::layer_norm_backward> layer_norm_backward;
  OpKernel<composite::batch_norm> batch_norm;
  OpKernel<composite::batch_norm_backward> batch_norm_backward;
  OpKernel<composite::group_norm> group_norm;
  OpKernel<composite::group_norm_backward> group_norm_backward;
  OpKernel<composite::lstm_cell> lstm_cell;
  OpKernel<composite::lstm_cell_backward> lstm_cell_backward;
  OpKernel<composite::sort> sort;
  OpKernel<composite::cumsum> cumsum;
  OpKernel<composite::scatter_reduce> scatter_reduce;
  OpKernel<composite::nonzero> nonzero;
  OpKernel<composite::fft> fft;

  /// The families whose kernels this device wants to be given float16 and bfloat16 as they are.
  /// It may still decline such a call of attention, convolution or cross-entropy, whose composites
  /// widen for themselves. For layer norm, pooling and softmax its primitives must then take 16-bit
  /// floats too.
  std::set<OpFamily> takes_16_bit;
  /// Whether Kernels::gemm can write the float32 sums of 16-bit operands to a float32 output.
  /// Kernels::im2col must then take 16-bit images, if convolution does.
  bool has_widening_gemm = false;
  /// Whether the device's own convolutions take, and never decline, volumes that are not empty and
  /// have modest padding. Other devices are given images made of the volumes' planes.
  bool convolves_volumes = false;
  /// The size of the pieces in which a composite fills a temporary array. The default keeps them in
  /// a CPU's cache, and a GPU wants few launches instead.
  std::int64_t workspace_elements = std::int64_t{1} << 18;
};

}  // namespace lockstep::detail
