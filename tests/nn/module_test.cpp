#include <cmath>

#include <lockstep/autograd/factories.h>
#include <lockstep/nn/init.h>
#include <lockstep/nn/layers.h>

#include "ops/close.h"
#include "ops/fixture.h"
#include "ops/table.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using Names = std::vector<std::string>;
using State = std::map<std::string, Array>;

struct Tied : nn::Module {
  Tensor forward(const Tensor& ids) { return linear(norm.forward(table.forward(ids)), head); }

  nn::Embedding& table = add<nn::Embedding>("table", 3, 2);
  nn::BatchNorm1d& norm = add<nn::BatchNorm1d>("norm", 2);
  Tensor head = add<nn::Module>("head").register_parameter("weight", table.weight);
  Tensor scale = register_parameter("scale", ones({}));
};

Names names_of(const std::vector<nn::NamedTensor>& tensors) {
  Names names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

Names names_of(const State& state) {
  Names names;
  for (const auto& [name, array] : state) names.push_back(name);
  return names;
}

Tensors snapshot(const State& state) {
  Tensors copies;
  for (const auto& [name, array] : state) copies.emplace_back(array.clone());
  return copies;
}

TEST(Module, ListsItsOwnFirstAndTiedTensorsOnce) {
  const Tied model;
  EXPECT_EQ(names_of(model.named_parameters()),
            (Names{"scale", "table.weight", "norm.weight", "norm.bias"}));
  EXPECT_EQ(names_of(model.named_buffers()),
            (Names{"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}));
  const State state = model.state_dict();
  EXPECT_EQ(state.size(), 8);
  EXPECT_TRUE(state.at("head.weight").shares_memory_with(state.at("table.weight")));
}

TEST(Module, TiedWeightsGetBothGradients) {
  Tied model;
  const Tensor seed = randn({3, 3});
  model.forward(arange(3)).backward(seed);
  const Tensor table = model.head.detach().requires_grad_();
  const Tensor head = model.head.detach().requires_grad_();
  linear(model.norm.forward(embedding(arange(3), table)), head).backward(seed);
  EXPECT_TRUE(are_close(model.head.grad(), table.grad() + head.grad(), 1e-6));
  model.zero_grad();
  for (const Tensor& parameter : model.parameters()) EXPECT_FALSE(parameter.grad().defined());
}

TEST(Module, RefusesBadRegistrations) {
  Tied model;
  EXPECT_ERROR(model.register_buffer("scale", ones({})), "register_buffer:", "'scale'");
  EXPECT_ERROR(model.add<nn::ReLU>("norm"), "add:", "'norm'");
  EXPECT_ERROR(model.register_parameter("ids", arange(2)), "'ids'", "int64");
  EXPECT_ERROR(model.register_parameter("twice", model.scale * 2), "'twice'", "not a leaf");
  EXPECT_ERROR(model.register_buffer("n", arange(2), nn::BufferSync::mean), "'n'", "no mean");
  EXPECT_ERROR(model.register_parameter("none", {}), "'none'", "undefined");
}

TEST(Module, LoadsByCopying) {
  Tied source;
  source.forward(arange(3));
  State state = source.state_dict();
  state.erase("table.weight");  // One name is enough for a tied weight.
  Tied model;
  model.load_state_dict(state);
  EXPECT_TRUE(are_close(snapshot(model.state_dict()), snapshot(source.state_dict())));
  EXPECT_FALSE(Array(model.head).shares_memory_with(source.head));

  model.load_state_dict({{"scale", Array::full({}, 4, Dtype::float16)}, {"other", {}}}, false);
  EXPECT_TRUE(holds(model.scale, {4}));
}

TEST(Module, ALoadThatIsNotStrictTellsWhatItSkipped) {
  nn::Linear layer(1, 1);
  const State state{{"weight", Array::full({1, 1}, 4)}, {"bais", Array::zeros({1})}};
  testing::internal::CaptureStderr();
  const nn::IncompatibleKeys skipped = layer.load_matching(state);
  layer.load_state_dict(layer.state_dict(), false);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_EQ(skipped.missing_keys, Names{"bias"});
  EXPECT_EQ(skipped.unexpected_keys, Names{"bais"});
  EXPECT_TRUE(holds(layer.weight, {4}));

  testing::internal::CaptureStderr();
  layer.load_state_dict(state, false);
  EXPECT_TRUE(testing::internal::GetCapturedStderr().ends_with(
      "'bais' is not in the model; 'bias' is missing\n"));
}

TEST(Module, RefusesTwoValuesForATiedWeight) {
  Tied model;
  const Tensors before = snapshot(model.state_dict());
  State state = Tied().state_dict();
  state["head.weight"] = Array::full({3, 2}, 7, Dtype::float16);
  for (const bool strict : {true, false}) {
    EXPECT_ERROR(model.load_state_dict(state, strict), "'head.weight' and 'table.weight'", "ties");
  }
  EXPECT_TRUE(are_close(snapshot(model.state_dict()), before));
  state["table.weight"] = Array::full({3, 2}, 7);
  model.load_state_dict(state);
  EXPECT_EQ(model.head.min().item<double>(), 7);
}

TEST(Module, AssigningToALayersMemberReplacesOrTiesIt) {
  nn::Module model;
  auto& table = model.add<nn::Embedding>("table", 3, 2);
  auto& norm = model.add<nn::BatchNorm1d>("norm", 2);
  auto& head = model.add<nn::Linear>("head", 2, 3, nn::Bias::without);
  table.weight = ones({3, 2}, {.requires_grad = true});
  head.weight = table.weight;
  head.bias = zeros({3}, {.requires_grad = true});
  norm.bias = {};
  norm.running_mean = full({2}, 5);
  EXPECT_EQ(names_of(model.named_parameters()),
            (Names{"table.weight", "norm.weight", "head.bias"}));
  const State state = model.state_dict();
  EXPECT_TRUE(state.at("head.weight").shares_memory_with(table.weight));
  EXPECT_TRUE(holds(Tensor(state.at("norm.running_mean")), {5, 5}));

  model.to(Dtype::float64);
  head.forward(norm.forward(table.forward(arange(3)))).sum().backward();
  EXPECT_EQ(head.bias.grad().dtype(), Dtype::float64);
  model.zero_grad();
  EXPECT_FALSE(head.bias.grad().defined() || head.weight.grad().defined());
}

TEST(Module, AComputedWeightLeavesTheRegisteredOneInPlace) {
  nn::Linear original(2, 2);
  const Tensor direction = original.weight;
  original.weight = direction * 2;
  const nn::Linear moved = std::move(original);
  EXPECT_TRUE(moved.parameters()[0].is_same(direction));
}

TEST(Module, LoadsItsOwnArraysUnderOtherNames) {
  nn::LayerNorm layer(2);
  layer.load_state_dict({{"weight", layer.bias}, {"bias", layer.weight}});
  EXPECT_TRUE(holds(cat(layer.parameters()), {0, 0, 1, 1}));
}

TEST(Module, AFailedLoadChangesNothing) {
  Tied model;
  const Tensors before = snapshot(model.state_dict());
  State state = Tied().state_dict();
  state["norm.bias"] = Array::zeros({3});
  state["norm.weight"] = Array::zeros({2}, Dtype::int64);
  state["extra"] = Array::zeros({});
  state.erase("scale");
  EXPECT_ERROR(model.load_state_dict(state), "load_state_dict:", "'norm.bias' has shape [3]",
               "'norm.weight' is int64", "'extra' is not", "'scale' is missing");
  EXPECT_ERROR(model.load_state_dict(state, false), "'norm.bias' has shape [3]");
  EXPECT_TRUE(are_close(snapshot(model.state_dict()), before));
}

TEST(Module, HandlesFollowAChangeOfDtype) {
  Tied model;
  model.forward(arange(3)).sum().backward();
  model.to(Dtype::float64);
  EXPECT_EQ(model.head.dtype(), Dtype::float64);
  EXPECT_EQ(model.head.grad().dtype(), Dtype::float64);
  EXPECT_EQ(model.norm.running_var.dtype(), Dtype::float64);
  EXPECT_EQ(model.norm.num_batches_tracked.dtype(), Dtype::int64);
  EXPECT_NO_THROW(model.forward(arange(3)).sum().backward());
  EXPECT_ERROR(model.to(Dtype::int32), "to:", "int32");
}

TEST(Module, KeepsItsChildrenAndTheirModeWhenMoved) {
  nn::Sequential original;
  const nn::Dropout& inner = original.append<nn::Sequential>().append<nn::Dropout>(1.0);
  nn::Sequential moved = std::move(original);
  EXPECT_TRUE(holds(moved.forward(ones({2})), {0, 0}));
  moved.eval();
  EXPECT_FALSE(inner.is_training());
  EXPECT_TRUE(holds(moved.forward(ones({2})), {1, 1}));
  moved.train();
  EXPECT_TRUE(inner.is_training());
}

/// The model of layer_answers() in make_fixture.py.
nn::Sequential every_layer() {
  using namespace nn;
  Sequential model;
  model.append<Conv2d>(2, 4, args::Size2d(3, 2), Conv2dOptions{.padding = 1, .groups = 2});
  model.append<BatchNorm2d>(4, 0.01, 0.3);
  model.append<LeakyReLU>(0.2);
  model.append<MaxPool2d>(2);
  model.append<ConvTranspose2d>(4, 6, 2, ConvTranspose2dOptions{.stride = 2, .groups = 2});
  model.append<GroupNorm>(3, 6);
  model.append<SiLU>();
  model.append<AvgPool2d>(2, Pool2dOptions{.stride = 1});
  model.append<AdaptiveAvgPool2d>(2);
  model.append<Flatten>(2);
  model.append<Conv1d>(6, 3, 2, Conv1dOptions{}, Bias::without);
  model.append<BatchNorm1d>(3);
  model.append<GELU>();
  model.append<LayerNorm>(Shape{3, 3});
  model.append<Flatten>();
  model.append<Linear>(9, 5);
  model.append<Tanh>();
  model.append<RMSNorm>(5);
  model.append<ReLU>();
  model.append<Linear>(5, 2, Bias::without);
  model.append<Sigmoid>();
  return model;
}

TEST(Layers, MatchPyTorchInOutputsAndState) {
  nn::Sequential model = every_layer();
  model.to(Dtype::float64);
  std::size_t index = 0;
  for (const Tensor& parameter : model.parameters()) {
    parameter.detach().copy_(make_seed(parameter, index++));
  }
  Tensors outputs;
  for (std::size_t batch = 0; batch < 3; ++batch) {
    model.train(batch < 2);
    outputs.push_back(
        model.forward(make_seed(zeros({3, 2, 4, 4}, {Dtype::float64}), batch).pow(3)));
  }
  EXPECT_TRUE(are_close(stack(outputs), Tensor(pytorch_answers().at("model_outputs")), 1e-10));

  const std::string prefix = "model.";
  State expected;
  for (const auto& [name, array] : pytorch_answers()) {
    if (name.starts_with(prefix)) expected[name.substr(prefix.size())] = array;
  }
  EXPECT_EQ(names_of(model.state_dict()), names_of(expected));
  EXPECT_TRUE(are_close(snapshot(model.state_dict()), snapshot(expected), 1e-10));
}

TEST(Layers, RefuseBadOptionsAtOnce) {
  EXPECT_ERROR(nn::Conv2d(3, 4, 1, {.groups = 2}), "Conv2d:", "3", "2 groups");
  EXPECT_ERROR(nn::GroupNorm(4, 6), "GroupNorm:", "6 channels", "4 groups");
  EXPECT_ERROR(nn::Dropout(-0.5), "Dropout:", "-0.5");
}

void expect_normal(const Tensor& weight, double variance) {
  EXPECT_NEAR(weight.pow(2).mean().item<double>() / variance, 1, 0.03);
  EXPECT_GT(weight.max().item<double>(), 3 * std::sqrt(variance));
}

void expect_uniform(const Tensor& weight, double bound) {
  EXPECT_NEAR(weight.min().item<double>() / bound, -1, 0.01);
  EXPECT_NEAR(weight.max().item<double>() / bound, 1, 0.01);
}

TEST(Initialisers, HaveTheScalesOfPyTorch) {
  manual_seed(1);
  constexpr double fan_in = 50 * 4;
  constexpr double fan_out = 300 * 4;
  const Tensor weight = nn::Conv2d(50, 300, 2).weight;
  expect_uniform(weight, 1 / std::sqrt(fan_in));
  expect_uniform(nn::init::xavier_uniform_(weight, 2), 2 * std::sqrt(6 / (fan_in + fan_out)));
  expect_normal(nn::init::xavier_normal_(weight), 2 / (fan_in + fan_out));
  expect_uniform(nn::init::kaiming_uniform_(weight), std::sqrt(6 / fan_in));
  expect_normal(nn::init::kaiming_normal_(weight, 2), 2 / (5 * fan_in));
  expect_normal(nn::init::normal_(weight, 5, 3) - 5, 9);
  EXPECT_TRUE(weight.is_leaf());
  expect_uniform(nn::Linear(4, 5000).bias, 0.5);
  expect_uniform(nn::ConvTranspose2d(500, 4, 2).weight, 0.25);
  expect_normal(nn::Embedding(300, 200).weight, 1);
}

TEST(Initialisers, RefuseNonsense) {
  EXPECT_ERROR(nn::init::uniform_(zeros({2}), 1, -1), "uniform_:", "from 1 up to -1");
  EXPECT_ERROR(nn::init::normal_(zeros({2}), 0, -1), "normal_:", "-1");
  EXPECT_ERROR(nn::init::xavier_uniform_(zeros({2})), "[2]", "fan-in");
}

}  // namespace
}  // namespace lockstep::test
