// The differentiable ops. Names and meanings follow PyTorch. They are defined under ops/, where
// each backward stands beside its forward. An args::Operand is any Tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <lockstep/array/random.h>
#include <lockstep/autograd/fft.h>
#include <lockstep/autograd/losses.h>
#include <lockstep/autograd/spatial.h>
#include <lockstep/autograd/subscript.h>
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
/// The remainder has the sign of the divisor, as in Python, and fmod() that of the dividend.
Tensor remainder(const args::Operand&, const Tensor&);
Tensor remainder(const args::Operand&, args::Number);
Tensor fmod(const args::Operand&, const Tensor&);
Tensor fmod(const args::Operand&, args::Number);
Tensor floor_divide(const args::Operand&, const Tensor&);
Tensor floor_divide(const args::Operand&, args::Number);
Tensor atan2(const args::Operand& y, const Tensor& x);
Tensor hypot(const args::Operand&, const Tensor&);
Tensor logaddexp(const args::Operand&, const Tensor&);
/// x log(y), which is 0 where x is.
Tensor xlogy(const args::Operand& x, const Tensor& y);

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
Tensor logical_xor(const args::Operand&, const Tensor&);
Tensor logical_not(const Tensor&);
Tensor isnan(const Tensor&);
Tensor isfinite(const Tensor&);
Tensor isinf(const args::Operand&);

struct IsCloseOptions {
  double rtol = 1e-5;
  double atol = 1e-8;
  bool equal_nan = false;
};

/// Whether |a - b| <= atol + rtol |b|.
Tensor isclose(const args::Operand& a, const Tensor& b, IsCloseOptions = {});
bool allclose(const args::Operand& a, const Tensor& b, IsCloseOptions = {});
/// Whether the shapes and all the elements are equal.
bool equal(const args::Operand&, const Tensor&);

Tensor where(const Tensor& condition, const Tensor& if_true, const Tensor& if_false);
Tensor where(const args::Operand& condition, const Tensor& if_true, args::Number if_false);
Tensor where(const args::Operand& condition, args::Number if_true, const Tensor& if_false);
Tensor where(const args::Operand& condition, args::Number if_true, args::Number if_false);
Tensor masked_fill(const Tensor&, const Tensor& mask, args::Number value);
Tensor maximum(const Tensor&, const Tensor&);
Tensor minimum(const Tensor&, const Tensor&);
Tensor clamp(const Tensor&, args::Number low, args::Number high);
Tensor clamp_min(const args::Operand&, args::Number low);
Tensor clamp_max(const args::Operand&, args::Number high);

struct NanToNumOptions {
  double nan = 0;
  std::optional<double> posinf = {};  ///< The dtype's largest value, unless given.
  std::optional<double> neginf = {};  ///< Its lowest, unless given.
};

Tensor nan_to_num(const args::Operand&, NanToNumOptions = {});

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
Tensor erfc(const args::Operand&);
Tensor trunc(const args::Operand&);
Tensor frac(const args::Operand&);
Tensor square(const args::Operand&);
Tensor reciprocal(const args::Operand&);
Tensor exp2(const args::Operand&);
Tensor log2(const args::Operand&);
Tensor log10(const args::Operand&);
Tensor asin(const args::Operand&);
Tensor acos(const args::Operand&);
Tensor sinh(const args::Operand&);
Tensor cosh(const args::Operand&);
Tensor asinh(const args::Operand&);
Tensor acosh(const args::Operand&);
Tensor atanh(const args::Operand&);

// ---- activations --------------------------------------------------------------------------------

enum class GeluApproximation { none, tanh };

Tensor tanh(const Tensor&);
Tensor sigmoid(const Tensor&);
Tensor softplus(const Tensor&);
Tensor relu(const Tensor&);
Tensor leaky_relu(const Tensor&, double negative_slope = 0.01);
Tensor silu(const Tensor&);
Tensor gelu(const Tensor&, GeluApproximation = GeluApproximation::none);
Tensor elu(const args::Operand&, double alpha = 1);
Tensor celu(const args::Operand&, double alpha = 1);
Tensor selu(const args::Operand&);
Tensor relu6(const args::Operand&);
Tensor hardsigmoid(const args::Operand&);
Tensor hardswish(const args::Operand&);
Tensor mish(const args::Operand&);
Tensor logsigmoid(const args::Operand&);
Tensor softsign(const args::Operand&);
Tensor hardtanh(const args::Operand&, double low = -1, double high = 1);
/// The first half along `dim`, times the sigmoid of the second.
Tensor glu(const args::Operand&, std::int64_t dim = -1);
/// `weight` holds one negative slope, or one for each channel.
Tensor prelu(const args::Operand&, const Tensor& weight);
/// Always drops. nn::Dropout does so only in training.
Tensor dropout(const Tensor&, double p);
/// These drop whole channels.
Tensor dropout2d(const args::Operand&, double p);
Tensor dropout3d(const args::Operand&, double p);

// ---- softmax ------------------------------------------------------------------------------------

Tensor softmax(const Tensor&, int dim);
Tensor log_softmax(const Tensor&, int dim);

// ---- joining ------------------------------------------------------------------------------------

Tensor cat(const Tensors&, int dim = 0);
Tensor stack(const Tensors&, int dim = 0);
/// `widths` holds (before, after) for the last dimension, then for the one before it, and so on.
/// A negative width cuts.
Tensor pad(const Tensor&, const std::vector<std::int64_t>& widths, args::Number value = 0);
Tensor pad(const Tensor&, const std::vector<std::int64_t>& widths, PaddingMode);
/// Views of the tensors, all of one shape.
Tensors broadcast_tensors(const Tensors&);
/// For each vector, a view that repeats it along the others: PyTorch's `indexing="ij"`.
Tensors meshgrid(const Tensors& vectors);
/// Matrices that have the last dimension on a diagonal.
Tensor diag_embed(const args::Operand&, std::int64_t offset = 0);
/// The diagonal of a matrix, or the matrix of a diagonal.
Tensor diag(const args::Operand&, std::int64_t offset = 0);

// ---- indexing: indices are integers from 0 ------------------------------------------------------

/// The result has the shape of `index`. In each other dimension, that is at most the input's.
Tensor gather(const Tensor& input, int dim, const Tensor& index);
/// As gather(), but the other dimensions broadcast.
Tensor take_along_dim(const Tensor&, const Tensor& indices, int dim);
Tensor index_select(const Tensor&, int dim, const Tensor& indices);
Tensor index_add(const Tensor&, int dim, const Tensor& indices, const Tensor& source);
/// The rows of `weight` that `ids` name.
Tensor embedding(const Tensor& ids, const Tensor& weight);
/// The row `padding_idx` gets no gradient.
Tensor embedding(const args::Operand& ids, const Tensor& weight, std::int64_t padding_idx);
Tensor index_copy(const args::Operand&, std::int64_t dim, const Tensor& indices,
                  const Tensor& source);
Tensor index_fill(const args::Operand&, std::int64_t dim, const Tensor& indices, args::Number);
Tensor masked_select(const args::Operand&, const Tensor& mask);
/// Where the mask is true, the next element of `source`.
Tensor masked_scatter(const args::Operand&, const Tensor& mask, const Tensor& source);
/// int64 [..., classes]. Without `classes`, there is one more than the largest id.
Tensor one_hot(const args::Operand& ids, std::optional<std::int64_t> classes = {});
/// How often each number from 0 occurs in a list.
Tensor bincount(const args::Operand& ids, std::int64_t minlength = 0);
/// Where each value would go in the last dimension of `sorted`: before equal ones, or after.
Tensor searchsorted(const args::Operand& sorted, const Tensor& values, bool right = false);

// ---- sampling -----------------------------------------------------------------------------------

/// 1 with each probability, and otherwise 0.
Tensor bernoulli(const args::Operand& probabilities, const Generator& = default_generator());
/// `count` int64 places for each row of `weights`, which need not add up to 1.
Tensor multinomial(const args::Operand& weights, std::int64_t count, bool replacement = false,
                   const Generator& = default_generator());

// ---- matmul -------------------------------------------------------------------------------------

Tensor matmul(const Tensor&, const Tensor&);
/// input weight^T + bias, for `weight` [out, in].
Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias = {});
/// Contracts the operands from left to right, as in `einsum("bij,bjk->bik", {a, b})`.
Tensor einsum(std::string_view equation, const Tensors& operands);
Tensor bmm(const args::Operand&, const Tensor&);
Tensor dot(const args::Operand&, const Tensor&);
Tensor outer(const args::Operand&, const Tensor&);
/// As torch.linalg.cross.
Tensor cross(const args::Operand&, const Tensor&, std::int64_t dim = -1);
/// The distances [..., m, n] between the rows of [..., m, width] and those of [..., n, width].
Tensor cdist(const args::Operand&, const Tensor&, double p = 2);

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
/// It keeps no running statistics.
Tensor instance_norm(const args::Operand&, const Tensor& weight = {}, const Tensor& bias = {},
                     double eps = 1e-5);

struct NormalizeOptions {
  double p = 2;
  int dim = 1;
  double eps = 1e-12;
};

/// Divides by the norm along one dimension.
Tensor normalize(const args::Operand&, NormalizeOptions = {});
Tensor cosine_similarity(const args::Operand&, const Tensor&, std::int64_t dim = 1,
                         double eps = 1e-8);

// ---- attention ----------------------------------------------------------------------------------

struct AttentionOptions {
  /// Broadcasts to [..., queries, keys]. Boolean, true where a query may look; or added to scores.
  Tensor mask = {};
  bool is_causal = false;
  std::optional<double> scale = {};  ///< 1 / sqrt(width), unless given.
  double dropout_p = 0;              ///< The share of the probabilities to drop, in any mode.
  /// Grouped-query attention: along dimension -3, each head of keys serves several of queries.
  bool enable_gqa = false;
};

/// For [..., length, width]. Memory grows linearly with length, unless there is dropout, or a
/// second derivative or the gradient of the mask is asked for.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& = {});

struct RotaryOptions {
  /// Rotate neighbours, as GPT-J does. Otherwise the halves pair up, as in Llama and GPT-NeoX.
  bool interleaved = false;
};

/// The float32 angles [..., width / 2] of rotary position embedding (RoPE): each of `positions`,
/// times base^(-2 i / width).
Tensor rotary_angles(const args::Operand& positions, std::int64_t width, double base = 10000);
/// Rotates pairs along the last dimension by angles that broadcast to [..., pairs]. Elements beyond
/// the pairs stay as they are.
Tensor rotary_embedding(const args::Operand&, const Tensor& cosines, const Tensor& sines,
                        RotaryOptions = {});

}  // namespace lockstep
