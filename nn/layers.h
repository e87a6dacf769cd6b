// The standard layers, with PyTorch's parameter names and starting values. As in PyTorch, assigning
// to a `weight`, a `bias` or a running statistic replaces it or ties it. Do so before wrapping.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include <lockstep/autograd/ops.h>
#include <lockstep/nn/module.h>

namespace lockstep::nn {

enum class Bias { without, with };

/// A layer that has a weight and, unless it is undefined, a bias.
struct Affine : Module {
  Tensor weight;
  Tensor bias;

 protected:
  /// Uniform within 1 / sqrt(fan-in), for a weight [_, in, ...].
  void draw_parameters(const Shape& weight_shape, std::int64_t outputs, Bias);
  /// Ones and zeros, which leave a normalised input as it is.
  void neutral_parameters(const Shape&, Bias);
  std::vector<detail::LayerMember> assignable_layer_members() const override;
};

struct Linear : Affine {
  Linear(std::int64_t in, std::int64_t out, Bias = Bias::with);
  Tensor forward(const Tensor&);
};

struct Conv1d : Affine {
  Conv1d(std::int64_t in, std::int64_t out, std::int64_t kernel, Conv1dOptions = {},
         Bias = Bias::with);
  Tensor forward(const Tensor&);
  Conv1dOptions options;
};

struct Conv2d : Affine {
  Conv2d(std::int64_t in, std::int64_t out, args::Size2d kernel, Conv2dOptions = {},
         Bias = Bias::with);
  Tensor forward(const Tensor&);
  Conv2dOptions options;
};

struct Conv3d : Affine {
  Conv3d(std::int64_t in, std::int64_t out, args::Size3d kernel, Conv3dOptions = {},
         Bias = Bias::with);
  Tensor forward(const Tensor&);
  Conv3dOptions options;
};

struct ConvTranspose1d : Affine {
  ConvTranspose1d(std::int64_t in, std::int64_t out, std::int64_t kernel,
                  ConvTranspose1dOptions = {}, Bias = Bias::with);
  Tensor forward(const Tensor&);
  ConvTranspose1dOptions options;
};

struct ConvTranspose2d : Affine {
  ConvTranspose2d(std::int64_t in, std::int64_t out, args::Size2d kernel,
                  ConvTranspose2dOptions = {}, Bias = Bias::with);
  Tensor forward(const Tensor&);
  ConvTranspose2dOptions options;
};

struct ConvTranspose3d : Affine {
  ConvTranspose3d(std::int64_t in, std::int64_t out, args::Size3d kernel,
                  ConvTranspose3dOptions = {}, Bias = Bias::with);
  Tensor forward(const Tensor&);
  ConvTranspose3dOptions options;
};

struct Embedding : Module {
  Embedding(std::int64_t count, std::int64_t width);
  /// The row `padding_id` starts as zeros, and gets no gradient.
  Embedding(std::int64_t count, std::int64_t width, std::int64_t padding_id);
  Tensor forward(const Tensor& ids);
  Tensor weight;
  std::optional<std::int64_t> padding_idx;

 protected:
  std::vector<detail::LayerMember> assignable_layer_members() const override;
};

struct NormOptions {
  double eps = 1e-5;
  bool affine = true;     ///< Whether the layer has a weight and a bias.
  double momentum = 0.1;  ///< For BatchNorm.
};

/// For [n, channels, ...], with any number of further dimensions.
struct BatchNorm : Affine {
  explicit BatchNorm(std::int64_t channels, double epsilon = 1e-5, double update_rate = 0.1);
  BatchNorm(std::int64_t channels, NormOptions);
  Tensor forward(const Tensor&);

  Tensor running_mean;
  Tensor running_var;
  Tensor num_batches_tracked;
  double eps;
  double momentum;

 protected:
  std::vector<detail::LayerMember> assignable_layer_members() const override;
};
struct BatchNorm1d : BatchNorm {
  using BatchNorm::BatchNorm;
};
struct BatchNorm2d : BatchNorm {
  using BatchNorm::BatchNorm;
};
struct BatchNorm3d : BatchNorm {
  using BatchNorm::BatchNorm;
};

/// For [n, channels, ...]. It keeps no running statistics.
struct InstanceNorm : Affine {
  explicit InstanceNorm(std::int64_t channels, NormOptions = {.affine = false});
  Tensor forward(const Tensor&);
  double eps;
};
using InstanceNorm1d = InstanceNorm;
using InstanceNorm2d = InstanceNorm;
using InstanceNorm3d = InstanceNorm;

struct LayerNorm : Affine {
  explicit LayerNorm(const args::Dims& normalized_shape, double epsilon = 1e-5, Bias = Bias::with);
  LayerNorm(const args::Dims& normalized_shape, NormOptions);
  Tensor forward(const Tensor&);
  double eps;

 private:
  Shape shape_;
};

struct RMSNorm : Affine {
  explicit RMSNorm(const args::Dims& normalized_shape, std::optional<double> epsilon = {});
  RMSNorm(const args::Dims& normalized_shape, std::optional<double> epsilon, bool affine);
  Tensor forward(const Tensor&);
  std::optional<double> eps;

 private:
  Shape shape_;
};

struct GroupNorm : Affine {
  GroupNorm(std::int64_t group_count, std::int64_t channels, double epsilon = 1e-5);
  GroupNorm(std::int64_t group_count, std::int64_t channels, NormOptions);
  Tensor forward(const Tensor&);
  std::int64_t groups;
  double eps;
};

struct Dropout : Module {
  explicit Dropout(double probability = 0.5);
  Tensor forward(const Tensor&);
  double p;
};

/// A layer with no state, from any function of one tensor.
class Lambda : public Module {
 public:
  explicit Lambda(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {}
  Tensor forward(const Tensor& input) { return function_(input); }

 private:
  std::function<Tensor(const Tensor&)> function_;
};

// clang-format off
struct ReLU      : Lambda { ReLU(); };
struct LeakyReLU : Lambda { explicit LeakyReLU(double negative_slope = 0.01); };
struct GELU      : Lambda { explicit GELU(GeluApproximation = GeluApproximation::none); };
struct SiLU      : Lambda { SiLU(); };
struct Tanh      : Lambda { Tanh(); };
struct Sigmoid   : Lambda { Sigmoid(); };
struct Flatten   : Lambda { explicit Flatten(int first = 1, int last = -1); };
struct Identity  : Lambda { Identity(); };
struct ELU       : Lambda { explicit ELU(double alpha = 1); };
struct Upsample  : Lambda { explicit Upsample(InterpolateOptions); };
struct PixelShuffle : Lambda { explicit PixelShuffle(std::int64_t factor); };
struct MaxPool1d : Lambda { explicit MaxPool1d(std::int64_t window, Pool1dOptions = {}); };
struct MaxPool2d : Lambda { explicit MaxPool2d(args::Size2d window, Pool2dOptions = {}); };
struct MaxPool3d : Lambda { explicit MaxPool3d(args::Size3d window, Pool3dOptions = {}); };
struct AvgPool1d : Lambda { explicit AvgPool1d(std::int64_t window, Pool1dOptions = {}); };
struct AvgPool2d : Lambda { explicit AvgPool2d(args::Size2d window, Pool2dOptions = {}); };
struct AvgPool3d : Lambda { explicit AvgPool3d(args::Size3d window, Pool3dOptions = {}); };
struct AdaptiveAvgPool1d : Lambda { explicit AdaptiveAvgPool1d(std::int64_t output_size); };
struct AdaptiveAvgPool2d : Lambda { explicit AdaptiveAvgPool2d(args::Size2d output_size); };
struct AdaptiveAvgPool3d : Lambda { explicit AdaptiveAvgPool3d(args::Size3d output_size); };
// clang-format on

/// Layers that run one after another, named "0", "1" and so on.
class Sequential : public Module {
 public:
  template <class M, class... Arguments>
  M& append(Arguments&&... arguments) {
    M& layer = add<M>(std::to_string(layers_.size()), std::forward<Arguments>(arguments)...);
    layers_.emplace_back([&layer](const Tensor& input) { return layer.forward(input); });
    return layer;
  }
  Tensor forward(Tensor);

 private:
  std::vector<std::function<Tensor(const Tensor&)>> layers_;
};

/// Children of one type, named "0", "1" and so on: `for (Block& block : blocks) ...`.
template <class M>
class ModuleList : public Module {
 public:
  ModuleList() = default;
  /// `count` children, each constructed from `arguments`.
  template <class... Arguments>
  explicit ModuleList(std::int64_t count, const Arguments&... arguments) {
    for (std::int64_t made = 0; made < count; ++made) append(arguments...);
  }

  /// `Derived` is M, or a class that derives from it.
  template <class Derived = M, class... Arguments>
  Derived& append(Arguments&&... arguments) {
    auto& child =
        add<Derived>(std::to_string(items_.size()), std::forward<Arguments>(arguments)...);
    items_.emplace_back(child);
    return child;
  }

  std::size_t size() const { return items_.size(); }
  M& operator[](std::size_t index) const { return items_.at(index); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<std::reference_wrapper<M>> items_;
};

}  // namespace lockstep::nn
