// The differentiable ops. Names and meanings follow PyTorch. They are defined under ops/, where
// each backward stands beside its forward.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

// ---- arithmetic: tensors broadcast, and a number may stand on either side -----------------------

Tensor operator+(const Tensor&, const Tensor&);
Tensor operator+(const Tensor&, args::Number);
Tensor operator+(args::Number, const Tensor&);
Tensor operator-(const Tensor&, const Tensor&);
Tensor operator-(const Tensor&, args::Number);
Tensor operator-(args::Number, const Tensor&);
Tensor operator*(const Tensor&, const Tensor&);
Tensor operator*(const Tensor&, args::Number);
Tensor operator*(args::Number, const Tensor&);
Tensor operator/(const Tensor&, const Tensor&);
Tensor operator/(const Tensor&, args::Number);
Tensor operator/(args::Number, const Tensor&);
Tensor operator-(const Tensor&);
Tensor pow(const Tensor& base, const Tensor& exponent);
Tensor lerp(const Tensor& start, const Tensor& end, double weight);

// ---- selection: comparisons give boolean tensors ------------------------------------------------

Tensor operator==(const Tensor&, const Tensor&);
Tensor operator==(const Tensor&, args::Number);
Tensor operator!=(const Tensor&, const Tensor&);
Tensor operator!=(const Tensor&, args::Number);
Tensor operator<(const Tensor&, const Tensor&);
Tensor operator<(const Tensor&, args::Number);
Tensor operator<=(const Tensor&, const Tensor&);
Tensor operator<=(const Tensor&, args::Number);
Tensor operator>(const Tensor&, const Tensor&);
Tensor operator>(const Tensor&, args::Number);
Tensor operator>=(const Tensor&, const Tensor&);
Tensor operator>=(const Tensor&, args::Number);
Tensor logical_and(const Tensor&, const Tensor&);
Tensor logical_or(const Tensor&, const Tensor&);
Tensor logical_not(const Tensor&);
Tensor isnan(const Tensor&);
Tensor isfinite(const Tensor&);

Tensor where(const Tensor& condition, const Tensor& if_true, const Tensor& if_false);
Tensor masked_fill(const Tensor&, const Tensor& mask, args::Number value);
Tensor maximum(const Tensor&, const Tensor&);
Tensor minimum(const Tensor&, const Tensor&);
Tensor clamp(const Tensor&, args::Number low, args::Number high);

// ---- unary --------------------------------------------------------------------------------------

Tensor abs(const Tensor&);
Tensor sign(const Tensor&);
Tensor floor(const Tensor&);
Tensor ceil(const Tensor&);
Tensor round(const Tensor&);
Tensor sqrt(const Tensor&);
Tensor rsqrt(const Tensor&);
Tensor exp(const Tensor&);
Tensor expm1(const Tensor&);
Tensor log(const Tensor&);
Tensor log1p(const Tensor&);
Tensor sin(const Tensor&);
Tensor cos(const Tensor&);
Tensor tan(const Tensor&);
Tensor atan(const Tensor&);
Tensor erf(const Tensor&);

// ---- activations --------------------------------------------------------------------------------

enum class GeluApproximation { none, tanh };

Tensor tanh(const Tensor&);
Tensor sigmoid(const Tensor&);
Tensor softplus(const Tensor&);
Tensor relu(const Tensor&);
Tensor leaky_relu(const Tensor&, double negative_slope = 0.01);
Tensor silu(const Tensor&);
Tensor gelu(const Tensor&, GeluApproximation = GeluApproximation::none);
/// Always drops. nn::Dropout does so only in training.
Tensor dropout(const Tensor&, double p);

// ---- softmax ------------------------------------------------------------------------------------

Tensor softmax(const Tensor&, int dim);
Tensor log_softmax(const Tensor&, int dim);

// ---- joining ------------------------------------------------------------------------------------

Tensor cat(const Tensors&, int dim = 0);
Tensor stack(const Tensors&, int dim = 0);
/// `widths` holds (before, after) for the last dimension, then for the one before it, and so on.
/// A negative width cuts.
Tensor pad(const Tensor&, const std::vector<std::int64_t>& widths, args::Number value = 0);

// ---- indexing: indices are integers from 0 ------------------------------------------------------

/// The result has the shape of `index`. In each other dimension, that is at most the input's.
Tensor gather(const Tensor& input, int dim, const Tensor& index);
/// As gather(), but the other dimensions broadcast.
Tensor take_along_dim(const Tensor&, const Tensor& indices, int dim);
Tensor index_select(const Tensor&, int dim, const Tensor& indices);
Tensor index_add(const Tensor&, int dim, const Tensor& indices, const Tensor& source);
/// The rows of `weight` that `ids` name.
Tensor embedding(const Tensor& ids, const Tensor& weight);

// ---- matmul -------------------------------------------------------------------------------------

Tensor matmul(const Tensor&, const Tensor&);
/// input weight^T + bias, for `weight` [out, in].
Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias = {});

// ---- convolution: of images [n, channels, height, width] or signals [n, channels, length] -------

struct Conv1dOptions {
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
  std::int64_t groups = 1;
};

struct Conv2dOptions {
  args::Size2d stride = 1;
  args::Size2d padding = 0;
  args::Size2d dilation = 1;
  std::int64_t groups = 1;
};

struct ConvTranspose2dOptions {
  args::Size2d stride = 1;
  args::Size2d padding = 0;
  args::Size2d output_padding = 0;
  args::Size2d dilation = 1;
  std::int64_t groups = 1;
};

Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
              Conv1dOptions = {});
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
              Conv2dOptions = {});
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
                        ConvTranspose2dOptions = {});

// ---- pooling ------------------------------------------------------------------------------------

struct Pool2dOptions {
  std::optional<args::Size2d> stride = {};  ///< The size of the window, unless given.
  args::Size2d padding = 0;
  bool count_include_pad = true;  ///< Whether padding counts in the divisor of an average.
};

Tensor max_pool2d(const Tensor&, args::Size2d window, Pool2dOptions = {});
Tensor avg_pool2d(const Tensor&, args::Size2d window, Pool2dOptions = {});
Tensor adaptive_max_pool2d(const Tensor&, args::Size2d output_size);
Tensor adaptive_avg_pool2d(const Tensor&, args::Size2d output_size);

// ---- normalization: `weight` and `bias` may be undefined ----------------------------------------

struct BatchNormOptions {
  bool training = true;  ///< Use the batch's statistics, and move the running ones towards them.
  double momentum = 0.1;
  double eps = 1e-5;
};

/// For [n, channels, ...]. In training, the running statistics may be undefined.
Tensor batch_norm(const Tensor&, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, BatchNormOptions = {});
Tensor layer_norm(const Tensor&, Shape normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);
/// `eps` is the precision of the dtype, unless given.
Tensor rms_norm(const Tensor&, Shape normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});
Tensor group_norm(const Tensor&, std::int64_t groups, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);

// ---- attention ----------------------------------------------------------------------------------

struct AttentionOptions {
  /// Broadcasts to [..., queries, keys]. Boolean, true where a query may look; or added to scores.
  Tensor mask = {};
  bool is_causal = false;
  std::optional<double> scale = {};  ///< 1 / sqrt(width), unless given.
};

/// For [..., length, width]. Memory grows linearly with length, unless a second derivative or the
/// gradient of the mask is asked for.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& = {});

// ---- losses -------------------------------------------------------------------------------------

enum class Reduction { none, mean, sum };

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
};

/// `logits` is [classes], [n, classes] or [n, classes, ...]. `targets` holds class numbers, in that
/// shape without the classes, or probabilities, in that very shape.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions = {});
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction = Reduction::mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        Reduction = Reduction::mean);

}  // namespace lockstep
