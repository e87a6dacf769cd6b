#include "ops.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include <lockstep/lockstep.h>

namespace lockstep::opinfo {
namespace {

/// Lets an op return one tensor or several.
struct Results {
  Results(const Tensor& one) : tensors{one} {}
  Results(Tensors all) : tensors(std::move(all)) {}

  Tensors tensors;
};

using Op = std::function<Results(const Arg&)>;

// ---- ops ----------------------------------------------------------------------------------------

Op unary(Tensor (*function)(const Tensor&)) {
  return [=](const Arg& a) { return function(a["input"]); };
}

Op binary(Tensor (*function)(const Tensor&, const Tensor&)) {
  return [=](const Arg& a) { return function(a["input"], a["other"]); };
}

template <class Operator>
Results infix(const Arg& a) {
  const Arg left = a["input"];
  const Arg right = a["other"];
  if (left.is_tensor() && right.is_tensor()) return Operator()(left.tensor(), right.tensor());
  if (left.is_tensor()) return Operator()(left.tensor(), right.number());
  if constexpr (std::is_invocable_v<Operator, args::Number, Tensor>) {
    return Operator()(left.number(), right.tensor());
  }
  throw Inexpressible("input as a number");
}

Op reduction(Tensor (Tensor::*whole)() const,
             Tensor (Tensor::*partial)(const args::Dims&, bool) const) {
  return [=](const Arg& a) {
    const Tensor x = a["input"];
    if (a["dim"].given()) return (x.*partial)(a["dim"].shape(), a["keepdim"].flag());
    need(!a["keepdim"].flag(), "keepdim without dim");
    return (x.*whole)();
  };
}

Op place(Tensor (Tensor::*whole)() const, Tensor (Tensor::*partial)(int, bool) const) {
  return [=](const Arg& a) {
    const Tensor x = a["input"];
    if (a["dim"].given()) return (x.*partial)(a["dim"].dim(), a["keepdim"].flag());
    need(!a["keepdim"].flag(), "keepdim without dim");
    return (x.*whole)();
  };
}

Results variance(const Arg& a) {
  const Tensor x = a["input"];
  const double correction = a["correction"].maybe_real().value_or(a["unbiased"].flag() ? 1 : 0);
  if (a["dim"].given() && !a["dim"].value.is_boolean()) {
    return x.var(a["dim"].shape(), a["keepdim"].flag(), correction);
  }
  need(!a["dim"].given() && correction == 1 && !a["keepdim"].flag(), "options without dim");
  return x.var();
}

Results add_in_place(const Arg& a) {
  const Tensor x = a["input"];
  if (a["other"].is_tensor()) return x.add_(a["other"].tensor(), a["alpha"].number());
  need(a["alpha"].real() == 1, "alpha with a number");
  return x.add_(a["other"].number());
}

Reduction reduction_of(const Arg& a) {
  const std::string name = a["reduction"].text();
  need(name == "none" || name == "sum" || name == "mean", "reduction=" + name);
  return name == "none" ? Reduction::none : name == "sum" ? Reduction::sum : Reduction::mean;
}

Op loss(Tensor (*function)(const Tensor&, const Tensor&, Reduction)) {
  return [=](const Arg& a) { return function(a["input"], a["target"], reduction_of(a)); };
}

GeluApproximation gelu_options(const Arg& a) {
  need(a["approximate"].text() == "none" || a["approximate"].text() == "tanh", "approximate");
  return a["approximate"].text() == "tanh" ? GeluApproximation::tanh : GeluApproximation::none;
}

Conv1dOptions conv1d_options(const Arg& a) {
  return {a["stride"].integer(), a["padding"].integer(), a["dilation"].integer(),
          a["groups"].integer()};
}

Conv2dOptions conv2d_options(const Arg& a) {
  return {a["stride"].pair(), a["padding"].pair(), a["dilation"].pair(), a["groups"].integer()};
}

ConvTranspose2dOptions transpose_options(const Arg& a) {
  return {a["stride"].pair(), a["padding"].pair(), a["output_padding"].pair(), a["dilation"].pair(),
          a["groups"].integer()};
}

Pool2dOptions pool_options(const Arg& a) {
  Pool2dOptions options{.padding = a["padding"].pair()};
  if (!a["stride"].value.empty()) options.stride = a["stride"].pair();
  if (a.value.contains("dilation")) {
    need(a["dilation"].pair().height == 1 && a["dilation"].pair().width == 1, "dilation");
  } else {
    options.count_include_pad = a["count_include_pad"].flag();
  }
  return options;
}

TensorOptions tensor_options(const Arg& a) { return {a["dtype"].dtype()}; }

// ---- layers and optimizers ----------------------------------------------------------------------

/// Gives the output, then the parameters' gradients and the buffers, each in the order of names.
template <class Layer>
Results run_layer(const Arg& a, Layer layer) {
  std::map<std::string, Array> state;
  for (const auto& entry : a["state"].value.items()) {
    state[entry.key()] = a["state"][entry.key()].tensor();
  }
  if (state.contains("weight")) layer.to(state["weight"].dtype());
  layer.load_state_dict(state);
  layer.train(a["module"]["training"].flag());
  Tensors results{layer.forward(a["input"])};
  if (!layer.parameters().empty()) sin(results[0]).sum().backward({.retain_graph = true});
  const auto by_name = [](std::vector<nn::NamedTensor> all) {
    std::ranges::sort(all, {}, &nn::NamedTensor::name);
    return all;
  };
  for (const auto& each : by_name(layer.named_parameters())) results.push_back(each.tensor.grad());
  for (const auto& each : by_name(layer.named_buffers())) results.push_back(each.tensor);
  return results;
}

Results layer(const Arg& a) {
  const Arg m = a["module"];
  const std::string kind = m["kind"].text();
  const auto n = [&](const char* name) { return m[name].integer(); };
  const auto run = [&](auto made) { return run_layer(a, std::move(made)); };
  const nn::Bias bias = a["state"].value.contains("bias") ? nn::Bias::with : nn::Bias::without;
  if (kind == "Linear") return run(nn::Linear(n("in_features"), n("out_features"), bias));
  if (kind == "Embedding") return run(nn::Embedding(n("num_embeddings"), n("embedding_dim")));
  if (kind == "Conv1d") {
    return run(
        nn::Conv1d(n("in_channels"), n("out_channels"), n("kernel_size"), conv1d_options(m), bias));
  }
  if (kind == "Conv2d") {
    return run(nn::Conv2d(n("in_channels"), n("out_channels"), m["kernel_size"].pair(),
                          conv2d_options(m), bias));
  }
  if (kind == "ConvTranspose2d") {
    return run(nn::ConvTranspose2d(n("in_channels"), n("out_channels"), m["kernel_size"].pair(),
                                   transpose_options(m), bias));
  }
  if (kind == "LayerNorm") {
    return run(nn::LayerNorm(m["normalized_shape"].shape(), m["eps"].real(), bias));
  }
  if (kind == "RMSNorm") {
    return run(nn::RMSNorm(m["normalized_shape"].shape(), m["eps"].maybe_real()));
  }
  if (kind == "MaxPool2d") return run(nn::MaxPool2d(m["kernel_size"].pair(), pool_options(m)));
  if (kind == "AvgPool2d") return run(nn::AvgPool2d(m["kernel_size"].pair(), pool_options(m)));
  if (kind == "AdaptiveAvgPool2d") return run(nn::AdaptiveAvgPool2d(m["output_size"].pair()));
  if (kind == "LeakyReLU") return run(nn::LeakyReLU(m["negative_slope"].real()));
  if (kind == "GELU") return run(nn::GELU(gelu_options(m)));
  if (kind == "ReLU") return run(nn::ReLU());
  if (kind == "SiLU") return run(nn::SiLU());
  if (kind == "Tanh") return run(nn::Tanh());
  if (kind == "Sigmoid") return run(nn::Sigmoid());
  need(bias == nn::Bias::with, "bias=False");
  if (kind == "GroupNorm") {
    return run(nn::GroupNorm(n("num_groups"), n("num_channels"), m["eps"].real()));
  }
  need(kind.starts_with("BatchNorm"), kind);
  return run(nn::BatchNorm(n("num_features"), m["eps"].real(), m["momentum"].real()));
}

Results optimize(const Arg& a) {
  const Tensor weight = a["input"].tensor().clone().requires_grad_();
  const Arg o = a["options"];
  const auto run = [&](auto optimizer) {
    for (const Tensor& gradient : a["gradients"].tensors()) {
      weight.set_grad(gradient.clone());
      if (a["max_norm"].given()) nn::clip_grad_norm_({weight}, a["max_norm"].real());
      optimizer.step();
      optimizer.zero_grad();
    }
    return weight.detach();
  };
  const double lr = o["lr"].real();
  const double decay = o["weight_decay"].real();
  if (a["kind"].text() == "SGD") {
    return run(optim::Sgd({weight}, {lr, o["momentum"].real(), decay, o["nesterov"].flag()}));
  }
  const double beta1 = o["betas"].item(0).real();
  const double beta2 = o["betas"].item(1).real();
  if (o["decoupled_weight_decay"].flag()) {
    return run(optim::AdamW({weight}, {lr, beta1, beta2, o["eps"].real(), decay}));
  }
  return run(optim::Adam({weight}, {lr, beta1, beta2, o["eps"].real(), decay}));
}

// The names of ops and arguments are those of SIGNATURES in signatures.py.
// clang-format off
#define OP(name, ...) {name, [](const Arg& a) -> Results { return __VA_ARGS__; }}
#define METHOD(name, ...) OP(name, a["input"].tensor().__VA_ARGS__)
const std::map<std::string, Op> table{
  {"abs", unary(abs)}, {"sign", unary(sign)}, {"floor", unary(floor)}, {"ceil", unary(ceil)},
  {"round", unary(round)}, {"sqrt", unary(sqrt)}, {"rsqrt", unary(rsqrt)}, {"exp", unary(exp)},
  {"expm1", unary(expm1)}, {"log", unary(log)}, {"log1p", unary(log1p)}, {"sin", unary(sin)},
  {"cos", unary(cos)}, {"tan", unary(tan)}, {"atan", unary(atan)}, {"erf", unary(erf)},
  {"tanh", unary(tanh)}, {"sigmoid", unary(sigmoid)}, {"softplus", unary(softplus)},
  {"relu", unary(relu)}, {"silu", unary(silu)}, {"isnan", unary(isnan)},
  {"isfinite", unary(isfinite)}, {"logical_not", unary(logical_not)},
  {"zeros_like", unary(zeros_like)}, {"ones_like", unary(ones_like)},
  OP("neg", -a["input"].tensor()),
  OP("gelu", gelu(a["input"], gelu_options(a))),
  OP("leaky_relu", leaky_relu(a["input"], a["negative_slope"].real())),

  {"add", infix<std::plus<>>}, {"sub", infix<std::minus<>>}, {"mul", infix<std::multiplies<>>},
  {"div", infix<std::divides<>>}, {"eq", infix<std::equal_to<>>}, {"lt", infix<std::less<>>},
  {"ne", infix<std::not_equal_to<>>}, {"le", infix<std::less_equal<>>},
  {"gt", infix<std::greater<>>}, {"ge", infix<std::greater_equal<>>},
  {"maximum", binary(maximum)}, {"minimum", binary(minimum)}, {"matmul", binary(matmul)},
  {"logical_and", binary(logical_and)}, {"logical_or", binary(logical_or)},
  OP("pow", a["exponent"].is_tensor() ? pow(a["input"].tensor(), a["exponent"].tensor())
                                      : a["input"].tensor().pow(a["exponent"].number())),
  OP("lerp", lerp(a["input"].tensor(), a["end"].tensor(), a["weight"].real())),
  OP("where", where(a["condition"], a["input"], a["other"])),
  OP("masked_fill", masked_fill(a["input"], a["mask"], a["value"].number())),
  OP("clamp", clamp(a["input"], a["min"].number(), a["max"].number())),

  {"sum", reduction(&Tensor::sum, &Tensor::sum)}, {"mean", reduction(&Tensor::mean, &Tensor::mean)},
  {"amax", reduction(&Tensor::max, &Tensor::max)}, {"amin", reduction(&Tensor::min, &Tensor::min)},
  {"argmax", place(&Tensor::argmax, &Tensor::argmax)}, {"var", variance},
  {"argmin", place(&Tensor::argmin, &Tensor::argmin)},
  METHOD("max", max()), METHOD("min", min()),
  METHOD("logsumexp", logsumexp(a["dim"].shape(), a["keepdim"].flag())),
  OP("softmax", softmax(a["input"], a["dim"].dim())),
  OP("log_softmax", log_softmax(a["input"], a["dim"].dim())),

  METHOD("clone", clone()), METHOD("contiguous", contiguous()), METHOD("detach", detach()),
  METHOD("to", to(a["dtype"].dtype())),
  METHOD("reshape", reshape(a["shape"].shape())),
  METHOD("view", view(a["shape"].shape())),
  METHOD("expand", expand(a["size"].shape())),
  METHOD("permute", permute(a["dims"].shape())),
  METHOD("transpose", transpose(a["dim"].dim(), a["dim1"].dim())),
  METHOD("flatten", flatten(a["start_dim"].dim(), a["end_dim"].dim())),
  METHOD("squeeze", squeeze(a["dim"].dim())),
  METHOD("unsqueeze", unsqueeze(a["dim"].dim())),
  METHOD("select", select(a["dim"].dim(), a["index"].integer())),
  METHOD("slice", slice(a["dim"].dim(), a["start"].integer(), a["end"].integer(),
                        a["step"].integer())),
  METHOD("split_with_sizes", split_with_sizes(a["split_sizes"].list(), a["dim"].dim())),
  OP("split", a["split_size"].value.is_array()
                  ? a["input"].tensor().split_with_sizes(a["split_size"].list(), a["dim"].dim())
                  : a["input"].tensor().split(a["split_size"].integer(), a["dim"].dim())),
  OP("cat", cat(a["tensors"].tensors(), a["dim"].dim())),
  OP("stack", stack(a["tensors"].tensors(), a["dim"].dim())),
  OP("pad", pad(a["input"], a["pad"].list(), a["value"].given() ? a["value"].number() : 0)),
  OP("gather", gather(a["input"].tensor(), a["dim"].dim(), a["index"].tensor())),
  OP("take_along_dim", take_along_dim(a["input"], a["index"], a["dim"].dim())),
  OP("index_select", index_select(a["input"], a["dim"].dim(), a["index"])),
  OP("index_add", index_add(a["input"], a["dim"].dim(), a["index"], a["source"])),
  OP("embedding", embedding(a["index"], a["weight"])),

  {"add_", add_in_place},
  OP("mul_", a["other"].is_tensor() ? a["input"].tensor().mul_(a["other"].tensor())
                                    : a["input"].tensor().mul_(a["other"].number())),
  METHOD("lerp_", lerp_(a["end"], a["weight"].real())),
  METHOD("clamp_", clamp_(a["min"].number(), a["max"].number())),
  METHOD("fill_", fill_(a["value"].number())),
  METHOD("copy_", copy_(a["other"])),

  OP("linear", linear(a["input"], a["weight"], a["bias"])),
  OP("conv1d", conv1d(a["input"], a["weight"], a["bias"], conv1d_options(a))),
  OP("conv2d", conv2d(a["input"], a["weight"], a["bias"], conv2d_options(a))),
  OP("conv_transpose2d",
     conv_transpose2d(a["input"], a["weight"], a["bias"], transpose_options(a))),
  OP("max_pool2d", max_pool2d(a["input"], a["kernel_size"].pair(), pool_options(a))),
  OP("avg_pool2d", avg_pool2d(a["input"], a["kernel_size"].pair(), pool_options(a))),
  OP("adaptive_max_pool2d", adaptive_max_pool2d(a["input"], a["output_size"].pair())),
  OP("adaptive_avg_pool2d", adaptive_avg_pool2d(a["input"], a["output_size"].pair())),
  OP("batch_norm", batch_norm(a["input"], a["running_mean"], a["running_var"], a["weight"],
                              a["bias"],
                              {a["training"].flag(), a["momentum"].real(), a["eps"].real()})),
  OP("layer_norm", layer_norm(a["input"], a["normalized_shape"].shape(), a["weight"], a["bias"],
                              a["eps"].real())),
  OP("rms_norm",
     rms_norm(a["input"], a["normalized_shape"].shape(), a["weight"], a["eps"].maybe_real())),
  OP("group_norm",
     group_norm(a["input"], a["num_groups"].integer(), a["weight"], a["bias"], a["eps"].real())),
  OP("scaled_dot_product_attention",
     scaled_dot_product_attention(
         a["query"], a["key"], a["value"],
         {a["attn_mask"], a["is_causal"].flag(), a["scale"].maybe_real()})),
  OP("cross_entropy",
     cross_entropy(a["input"], a["target"],
                   {a["ignore_index"].integer(), a["label_smoothing"].real(), reduction_of(a)})),
  {"mse_loss", loss(mse_loss)}, {"l1_loss", loss(l1_loss)},
  {"binary_cross_entropy_with_logits", loss(binary_cross_entropy_with_logits)},

  OP("zeros", zeros(a["size"].shape(), tensor_options(a))),
  OP("ones", ones(a["size"].shape(), tensor_options(a))),
  OP("full", full(a["size"].shape(), a["fill_value"].number(), tensor_options(a))),
  OP("arange", (need(a["end"].number().is_integer, "a real end"), arange(a["end"].integer()))),
  OP("linspace",
     linspace(a["start"].real(), a["end"].real(), a["steps"].integer(), tensor_options(a))),

  OP("gradients", grad({a["input"]}, a["leaves"].tensors(), {.create_graph = true})),
  {"layer", layer}, {"optimize", optimize},
};
// clang-format on

}  // namespace

Tensors call_op(const std::string& name, const Arg& arguments) {
  return table.at(name)(arguments).tensors;
}

}  // namespace lockstep::opinfo
