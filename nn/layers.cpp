#include <cmath>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/ops/support.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/nn/init.h>
#include <lockstep/nn/layers.h>

namespace lockstep::nn {
namespace {

using detail::ModuleAccess;

/// `second` / `groups`, once both counts of channels are known to divide into the groups.
std::int64_t per_group(const char* layer, std::int64_t first, std::int64_t second,
                       std::int64_t groups) {
  if (groups < 1 || first % groups != 0 || second % groups != 0) {
    detail::fail("{}: {} and {} channels do not divide into {} groups", layer, first, second,
                 groups);
  }
  return second / groups;
}

}  // namespace

void Affine::draw_parameters(const Shape& weight_shape, std::int64_t outputs, Bias wanted) {
  const auto fan_in = static_cast<double>(weight_shape.erased(0).numel());
  const double bound = fan_in > 0 ? 1 / std::sqrt(fan_in) : 0;
  const auto drawn = [&](const Shape& shape) {
    return init::uniform_(zeros(shape), -bound, bound);
  };
  weight = register_parameter("weight", drawn(weight_shape));
  if (wanted == Bias::with) bias = register_parameter("bias", drawn({outputs}));
}

void Affine::neutral_parameters(const Shape& shape, Bias wanted) {
  weight = register_parameter("weight", ones(shape));
  if (wanted == Bias::with) bias = register_parameter("bias", zeros(shape));
}

std::vector<detail::LayerMember> Affine::assignable_layer_members() const {
  return {{"weight", weight}, {"bias", bias}};
}

Linear::Linear(std::int64_t in, std::int64_t out, Bias wanted) {
  draw_parameters({out, in}, out, wanted);
}

Tensor Linear::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("Linear", *this);
  return linear(input, weight, bias);
}

Conv1d::Conv1d(std::int64_t in, std::int64_t out, std::int64_t kernel, Conv1dOptions chosen,
               Bias wanted)
    : options(chosen) {
  draw_parameters({out, per_group("Conv1d", out, in, options.groups), kernel}, out, wanted);
}

Tensor Conv1d::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("Conv1d", *this);
  return conv1d(input, weight, bias, options);
}

Conv2d::Conv2d(std::int64_t in, std::int64_t out, args::Size2d kernel, Conv2dOptions chosen,
               Bias wanted)
    : options(chosen) {
  const std::int64_t depth = per_group("Conv2d", out, in, options.groups);
  draw_parameters({out, depth, kernel.height, kernel.width}, out, wanted);
}

Tensor Conv2d::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("Conv2d", *this);
  return conv2d(input, weight, bias, options);
}

ConvTranspose2d::ConvTranspose2d(std::int64_t in, std::int64_t out, args::Size2d kernel,
                                 ConvTranspose2dOptions chosen, Bias wanted)
    : options(chosen) {
  const std::int64_t depth = per_group("ConvTranspose2d", in, out, options.groups);
  draw_parameters({in, depth, kernel.height, kernel.width}, out, wanted);
}

Tensor ConvTranspose2d::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("ConvTranspose2d", *this);
  return conv_transpose2d(input, weight, bias, options);
}

Conv3d::Conv3d(std::int64_t in, std::int64_t out, args::Size3d kernel, Conv3dOptions chosen,
               Bias wanted)
    : options(chosen) {
  const std::int64_t each = per_group("Conv3d", out, in, options.groups);
  draw_parameters({out, each, kernel.depth, kernel.height, kernel.width}, out, wanted);
}

Tensor Conv3d::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("Conv3d", *this);
  return conv3d(input, weight, bias, options);
}

ConvTranspose1d::ConvTranspose1d(std::int64_t in, std::int64_t out, std::int64_t kernel,
                                 ConvTranspose1dOptions chosen, Bias wanted)
    : options(chosen) {
  draw_parameters({in, per_group("ConvTranspose1d", in, out, options.groups), kernel}, out, wanted);
}

Tensor ConvTranspose1d::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("ConvTranspose1d", *this);
  return conv_transpose1d(input, weight, bias, options);
}

ConvTranspose3d::ConvTranspose3d(std::int64_t in, std::int64_t out, args::Size3d kernel,
                                 ConvTranspose3dOptions chosen, Bias wanted)
    : options(chosen) {
  const std::int64_t each = per_group("ConvTranspose3d", in, out, options.groups);
  draw_parameters({in, each, kernel.depth, kernel.height, kernel.width}, out, wanted);
}

Tensor ConvTranspose3d::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("ConvTranspose3d", *this);
  return conv_transpose3d(input, weight, bias, options);
}

Embedding::Embedding(std::int64_t count, std::int64_t width, std::int64_t padding_id)
    : Embedding(count, width) {
  if (padding_id < -count || padding_id >= count) {
    detail::fail("Embedding: the padding id {} is not one of {} rows", padding_id, count);
  }
  padding_idx = padding_id;
  weight.detach().select(0, padding_id).zero_();
}

Embedding::Embedding(std::int64_t count, std::int64_t width)
    : weight(register_parameter("weight", randn({count, width}))) {}

Tensor Embedding::forward(const Tensor& ids) {
  ModuleAccess::require_wrapped_members("Embedding", *this);
  return padding_idx ? embedding(ids, weight, *padding_idx) : embedding(ids, weight);
}

std::vector<detail::LayerMember> Embedding::assignable_layer_members() const {
  return {{"weight", weight}};
}

BatchNorm::BatchNorm(std::int64_t channels, double epsilon, double update_rate)
    : BatchNorm(channels, {.eps = epsilon, .momentum = update_rate}) {}

BatchNorm::BatchNorm(std::int64_t channels, NormOptions options)
    : running_mean(register_buffer("running_mean", zeros({channels}))),
      running_var(register_buffer("running_var", ones({channels}))),
      num_batches_tracked(register_buffer("num_batches_tracked", zeros({}, {Dtype::int64}))),
      eps(options.eps),
      momentum(options.momentum) {
  if (options.affine) neutral_parameters({channels}, Bias::with);
}

Tensor BatchNorm::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("BatchNorm", *this);
  Tensor output = batch_norm(input, running_mean, running_var, weight, bias,
                             {.training = is_training(), .momentum = momentum, .eps = eps});
  if (is_training()) num_batches_tracked.add_(1);
  return output;
}

std::vector<detail::LayerMember> BatchNorm::assignable_layer_members() const {
  return {{"weight", weight},
          {"bias", bias},
          {"running_mean", running_mean, true},
          {"running_var", running_var, true},
          {"num_batches_tracked", num_batches_tracked, true}};
}

InstanceNorm::InstanceNorm(std::int64_t channels, NormOptions options) : eps(options.eps) {
  if (options.affine) neutral_parameters({channels}, Bias::with);
}

Tensor InstanceNorm::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("InstanceNorm", *this);
  return instance_norm(input, weight, bias, eps);
}

LayerNorm::LayerNorm(const args::Dims& normalized_shape, double epsilon, Bias wanted)
    : eps(epsilon), shape_(normalized_shape.list) {
  neutral_parameters(shape_, wanted);
}

LayerNorm::LayerNorm(const args::Dims& normalized_shape, NormOptions options)
    : eps(options.eps), shape_(normalized_shape.list) {
  if (options.affine) neutral_parameters(shape_, Bias::with);
}

Tensor LayerNorm::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("LayerNorm", *this);
  return layer_norm(input, weight.defined() ? weight.shape() : shape_, weight, bias, eps);
}

RMSNorm::RMSNorm(const args::Dims& normalized_shape, std::optional<double> epsilon)
    : RMSNorm(normalized_shape, epsilon, /*affine=*/true) {}

RMSNorm::RMSNorm(const args::Dims& normalized_shape, std::optional<double> epsilon, bool affine)
    : eps(epsilon), shape_(normalized_shape.list) {
  if (affine) neutral_parameters(shape_, Bias::without);
}

Tensor RMSNorm::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("RMSNorm", *this);
  return rms_norm(input, weight.defined() ? weight.shape() : shape_, weight, eps);
}

GroupNorm::GroupNorm(std::int64_t group_count, std::int64_t channels, double epsilon)
    : GroupNorm(group_count, channels, {.eps = epsilon, .affine = true}) {}

GroupNorm::GroupNorm(std::int64_t group_count, std::int64_t channels, NormOptions options)
    : groups(group_count), eps(options.eps) {
  if (groups < 1 || channels % groups != 0) {
    detail::fail("GroupNorm: {} channels do not divide into {} groups", channels, groups);
  }
  if (options.affine) neutral_parameters({channels}, Bias::with);
}

Tensor GroupNorm::forward(const Tensor& input) {
  ModuleAccess::require_wrapped_members("GroupNorm", *this);
  return group_norm(input, groups, weight, bias, eps);
}

Dropout::Dropout(double probability) : p(probability) {
  detail::require_fraction("Dropout", "the probability", p);
}

Tensor Dropout::forward(const Tensor& input) { return is_training() ? dropout(input, p) : input; }

ReLU::ReLU() : Lambda(relu) {}
SiLU::SiLU() : Lambda(silu) {}
Tanh::Tanh() : Lambda(tanh) {}
Sigmoid::Sigmoid() : Lambda(sigmoid) {}

LeakyReLU::LeakyReLU(double negative_slope)
    : Lambda([=](const Tensor& x) { return leaky_relu(x, negative_slope); }) {}

GELU::GELU(GeluApproximation approximation)
    : Lambda([=](const Tensor& x) { return gelu(x, approximation); }) {}

Flatten::Flatten(int first, int last)
    : Lambda([=](const Tensor& x) { return x.flatten(first, last); }) {}

Identity::Identity() : Lambda(std::identity()) {}
ELU::ELU(double alpha) : Lambda([=](const Tensor& x) { return elu(x, alpha); }) {}

Upsample::Upsample(InterpolateOptions options)
    : Lambda([chosen = std::move(options)](const Tensor& x) { return interpolate(x, chosen); }) {}

PixelShuffle::PixelShuffle(std::int64_t factor)
    : Lambda([=](const Tensor& x) { return pixel_shuffle(x, factor); }) {}

MaxPool1d::MaxPool1d(std::int64_t window, Pool1dOptions options)
    : Lambda([=](const Tensor& x) { return max_pool1d(x, window, options); }) {}

MaxPool2d::MaxPool2d(args::Size2d window, Pool2dOptions options)
    : Lambda([=](const Tensor& x) { return max_pool2d(x, window, options); }) {}

MaxPool3d::MaxPool3d(args::Size3d window, Pool3dOptions options)
    : Lambda([=](const Tensor& x) { return max_pool3d(x, window, options); }) {}

AvgPool1d::AvgPool1d(std::int64_t window, Pool1dOptions options)
    : Lambda([=](const Tensor& x) { return avg_pool1d(x, window, options); }) {}

AvgPool2d::AvgPool2d(args::Size2d window, Pool2dOptions options)
    : Lambda([=](const Tensor& x) { return avg_pool2d(x, window, options); }) {}

AvgPool3d::AvgPool3d(args::Size3d window, Pool3dOptions options)
    : Lambda([=](const Tensor& x) { return avg_pool3d(x, window, options); }) {}

AdaptiveAvgPool1d::AdaptiveAvgPool1d(std::int64_t output_size)
    : Lambda([=](const Tensor& x) { return adaptive_avg_pool1d(x, output_size); }) {}

AdaptiveAvgPool2d::AdaptiveAvgPool2d(args::Size2d output_size)
    : Lambda([=](const Tensor& x) { return adaptive_avg_pool2d(x, output_size); }) {}

AdaptiveAvgPool3d::AdaptiveAvgPool3d(args::Size3d output_size)
    : Lambda([=](const Tensor& x) { return adaptive_avg_pool3d(x, output_size); }) {}

Tensor Sequential::forward(Tensor values) {
  for (const auto& layer : layers_) values = layer(values);
  return values;
}

}  // namespace lockstep::nn
