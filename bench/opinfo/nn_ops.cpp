// The functions of torch.nn.functional that take options, the layers and the optimizers.
#include <algorithm>

#include "ops.h"

namespace lockstep::opinfo {
namespace {

// ---- options ------------------------------------------------------------------------------------

Reduction reduction_of(const Arg& a) {
  using enum Reduction;
  return a["reduction"].choice<Reduction>(
      {{"none", none}, {"sum", sum}, {"mean", mean}, {"batchmean", batchmean}});
}

template <class Options, class Size = decltype(Options::padding)>
Options convolution(const Arg& a) {
  const Arg padding = a["padding"];
  const bool is_word = padding.value.is_string();
  return {a["stride"].sizes<Size>(),
          is_word ? Size(0) : padding.sizes<Size>(),
          a["dilation"].sizes<Size>(),
          a["groups"].integer(),
          is_word && padding.choice<bool>({{"same", true}, {"valid", false}}),
          a.value.contains("padding_mode") ? padding_mode_named(a["padding_mode"])
                                           : PaddingMode::zeros};
}

template <class Options, class Size = decltype(Options::padding)>
Options transposed(const Arg& a) {
  return {a["stride"].sizes<Size>(), a["padding"].sizes<Size>(), a["output_padding"].sizes<Size>(),
          a["dilation"].sizes<Size>(), a["groups"].integer()};
}

template <class Options, class Size = decltype(Options::padding)>
Options pooling(const Arg& a) {
  Options options{.padding = a["padding"].sizes<Size>(), .ceil_mode = a["ceil_mode"].flag()};
  if (!a["stride"].value.empty()) options.stride = a["stride"].sizes<Size>();
  if (a.value.contains("dilation")) {
    need(std::ranges::all_of(a["dilation"].list(), [](int64_t each) { return each == 1; }),
         "dilation");
  } else {
    options.count_include_pad = a["count_include_pad"].flag();
  }
  return options;
}

InterpolationMode interpolation_of(const Arg& a) {
  using enum InterpolationMode;
  return a["mode"].choice<InterpolationMode>({{"nearest", nearest},
                                              {"nearest-exact", nearest_exact},
                                              {"linear", linear},
                                              {"bilinear", linear},
                                              {"trilinear", linear},
                                              {"bicubic", cubic},
                                              {"area", area}});
}

Results interpolated(const Arg& a) {
  InterpolateOptions options{.mode = interpolation_of(a),
                             .align_corners = a["align_corners"].flag(),
                             .antialias = a["antialias"].flag()};
  need(!a["recompute_scale_factor"].flag(), "recompute_scale_factor");
  need(!(options.align_corners && options.antialias), "align_corners with antialias");
  if (a["size"].given()) options.size = a["size"].list();
  const Arg factor = a["scale_factor"];
  for (std::size_t index = 0; index < factor.value.size(); ++index) {
    options.scale_factor.push_back((factor.value.is_array() ? factor.item(index) : factor).real());
  }
  return interpolate(a.input(), options);
}

Results sampled(const Arg& a) {
  need(a["mode"].text() != "bicubic", "mode=bicubic");
  return grid_sample(
      a.input(), a["grid"],
      {interpolation_of(a), padding_mode_named(a["padding_mode"]), a["align_corners"].flag()});
}

// ---- layers and optimizers ----------------------------------------------------------------------

Tensors outputs_of(auto& layer, const Tensor& input, const Tensors& /*more*/) {
  return {layer.forward(input)};
}

Tensors outputs_of(nn::LSTM& layer, const Tensor& input, Tensors states) {
  states.resize(2);
  const auto [output, hidden, cell] = layer.forward(input, states[0], states[1]);
  return {output, hidden, cell};
}

Tensors outputs_of(nn::GRU& layer, const Tensor& input, Tensors states) {
  states.resize(1);
  const auto [output, hidden] = layer.forward(input, states[0]);
  return {output, hidden};
}

/// Gives the outputs, then the parameters' gradients and the buffers, each in the order of names.
template <class Layer>
Results run_layer(const Arg& a, Layer layer) {
  std::map<std::string, Array> state;
  for (const auto& entry : a["state"].value.items()) {
    state[entry.key()] = a["state"][entry.key()].tensor();
  }
  for (const auto& [name, values] : state) {
    if (is_floating(values.dtype())) layer.to(values.dtype());
  }
  layer.load_state_dict(state);
  layer.train(a["module"]["training"].flag());
  Tensors results = outputs_of(layer, a["input"], a["more"].tensors());
  if (!layer.parameters().empty()) sin(results[0]).sum().backward({.retain_graph = true});
  const auto by_name = [](std::vector<nn::NamedTensor> all) {
    std::ranges::sort(all, {}, &nn::NamedTensor::name);
    return all;
  };
  for (const auto& each : by_name(layer.named_parameters())) results.push_back(each.tensor.grad());
  for (const auto& each : by_name(layer.named_buffers())) results.push_back(each.tensor);
  return results;
}

/// The options of a layer, by PyTorch's names for them.
struct LayerSpec {
  Arg operator[](const char* name) const { return call["module"][name]; }
  int64_t count(const char* name) const { return (*this)[name].integer(); }
  bool has(const char* parameter) const { return call["state"].value.contains(parameter); }
  nn::Bias bias() const { return has("bias") ? nn::Bias::with : nn::Bias::without; }
  nn::RecurrentOptions recurrence() const {
    const auto flag = [&](const char* name) { return (*this)[name].flag(); };
    return {count("num_layers"), flag("bias"), flag("batch_first"), (*this)["dropout"].real(),
            flag("bidirectional")};
  }
  nn::NormOptions norm() const {
    need(has("weight") == has("bias"), "bias=False");
    return {(*this)["eps"].real(), has("weight")};
  }

  const Arg& call;
};

nn::BatchNorm batch_norm_layer(const LayerSpec& m) {
  need(m["track_running_stats"].flag(), "track_running_stats");
  return {m.count("num_features"), {m.norm().eps, m.norm().affine, m["momentum"].real()}};
}

nn::InstanceNorm instance_norm_layer(const LayerSpec& m, int dims) {
  need(!m["track_running_stats"].flag(), "track_running_stats");
  need(m.call.input().dim() == 2 + dims, "an input without a batch");
  return nn::InstanceNorm(m.count("num_features"), m.norm());
}

// clang-format off
#define MADE(name, ...) \
  {name, [](const Arg& a) { [[maybe_unused]] const LayerSpec m{a}; return run_layer(a, __VA_ARGS__); }}
#define LAYER(Kind, ...) MADE(#Kind, nn::Kind(__VA_ARGS__))
#define CONVOLVING(Kind, size, options) \
  LAYER(Kind, m.count("in_channels"), m.count("out_channels"), m["kernel_size"].size(), \
        options<Kind##Options>(a["module"]), m.bias())  /* NOLINT(bugprone-macro-parentheses): a template. */
#define POOLING(Kind, size, Options) LAYER(Kind, m["kernel_size"].size(), pooling<Options>(a["module"]))
const Table layers{
  LAYER(Linear, m.count("in_features"), m.count("out_features"), m.bias()),
  MADE("Embedding", m["padding_idx"].given()
      ? nn::Embedding(m.count("num_embeddings"), m.count("embedding_dim"), m.count("padding_idx"))
      : nn::Embedding(m.count("num_embeddings"), m.count("embedding_dim"))),
  LAYER(LSTM, m.count("input_size"), m.count("hidden_size"), m.recurrence()),
  LAYER(GRU, m.count("input_size"), m.count("hidden_size"), m.recurrence()),
  CONVOLVING(Conv1d, integer, convolution), CONVOLVING(ConvTranspose1d, integer, transposed),
  CONVOLVING(Conv2d, pair, convolution), CONVOLVING(ConvTranspose2d, pair, transposed),
  CONVOLVING(Conv3d, triple, convolution), CONVOLVING(ConvTranspose3d, triple, transposed),
  POOLING(MaxPool1d, integer, Pool1dOptions), POOLING(AvgPool1d, integer, Pool1dOptions),
  POOLING(MaxPool2d, pair, Pool2dOptions), POOLING(AvgPool2d, pair, Pool2dOptions),
  POOLING(MaxPool3d, triple, Pool3dOptions), POOLING(AvgPool3d, triple, Pool3dOptions),
  LAYER(AdaptiveAvgPool1d, m.count("output_size")),
  LAYER(AdaptiveAvgPool2d, m["output_size"].pair()),
  LAYER(AdaptiveAvgPool3d, m["output_size"].triple()),
  MADE("BatchNorm1d", batch_norm_layer(m)), MADE("InstanceNorm1d", instance_norm_layer(m, 1)),
  MADE("BatchNorm2d", batch_norm_layer(m)), MADE("InstanceNorm2d", instance_norm_layer(m, 2)),
  MADE("BatchNorm3d", batch_norm_layer(m)), MADE("InstanceNorm3d", instance_norm_layer(m, 3)),
  MADE("LayerNorm", m.has("weight")
      ? nn::LayerNorm(m["normalized_shape"].shape(), m["eps"].real(), m.bias())
      : nn::LayerNorm(m["normalized_shape"].shape(), m.norm())),
  LAYER(RMSNorm, m["normalized_shape"].shape(), m["eps"].maybe_real(), m.has("weight")),
  LAYER(GroupNorm, m.count("num_groups"), m.count("num_channels"), m.norm()),
  LAYER(ELU, m["alpha"].real()), LAYER(LeakyReLU, m["negative_slope"].real()),
  LAYER(GELU, gelu_options(a["module"])), LAYER(ReLU), LAYER(SiLU), LAYER(Tanh), LAYER(Sigmoid),
};
// clang-format on

Results layer(const Arg& a) { return layers.at(a["module"]["kind"].text())(a); }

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
  if (a["kind"].text() == "RMSprop") {
    return run(optim::RMSprop({weight}, {lr, o["alpha"].real(), o["eps"].real(), decay,
                                         o["momentum"].real(), o["centered"].flag()}));
  }
  const double beta1 = o["betas"].item(0).real();
  const double beta2 = o["betas"].item(1).real();
  if (o["decoupled_weight_decay"].flag()) {
    return run(optim::AdamW({weight}, {lr, beta1, beta2, o["eps"].real(), decay}));
  }
  return run(optim::Adam({weight}, {lr, beta1, beta2, o["eps"].real(), decay}));
}

// clang-format off
#define CONVOLUTION(name, ...) OP(#name, name(a.input(), a["weight"], a["bias"], __VA_ARGS__(a)))
#define POOL(name, Options) \
  OP(#name, name(a.input(), a["kernel_size"].sizes<decltype(Options::padding)>(), pooling<Options>(a)))
#define ADAPTIVE(name, size) OP(#name, name(a.input(), a["output_size"].size()))
#define LOSS(name, ...) OP(#name, name(a.input(), a["target"], __VA_ARGS__))
const Table of_networks{
  OP("linear", linear(a["input"], a["weight"], a["bias"])),
  CONVOLUTION(conv1d, convolution<Conv1dOptions>), CONVOLUTION(conv2d, convolution<Conv2dOptions>),
  CONVOLUTION(conv3d, convolution<Conv3dOptions>),
  CONVOLUTION(conv_transpose1d, transposed<ConvTranspose1dOptions>),
  CONVOLUTION(conv_transpose2d, transposed<ConvTranspose2dOptions>),
  CONVOLUTION(conv_transpose3d, transposed<ConvTranspose3dOptions>),
  POOL(max_pool1d, Pool1dOptions), POOL(max_pool2d, Pool2dOptions), POOL(max_pool3d, Pool3dOptions),
  POOL(avg_pool1d, Pool1dOptions), POOL(avg_pool2d, Pool2dOptions), POOL(avg_pool3d, Pool3dOptions),
  ADAPTIVE(adaptive_max_pool1d, integer), ADAPTIVE(adaptive_avg_pool1d, integer),
  ADAPTIVE(adaptive_max_pool2d, pair), ADAPTIVE(adaptive_avg_pool2d, pair),
  ADAPTIVE(adaptive_max_pool3d, triple), ADAPTIVE(adaptive_avg_pool3d, triple),
  {"interpolate", interpolated}, {"grid_sample", sampled},
  OP("pixel_shuffle", pixel_shuffle(a.input(), a["factor"].integer())),
  OP("pixel_unshuffle", pixel_unshuffle(a.input(), a["factor"].integer())),

  OP("batch_norm", batch_norm(a["input"], a["running_mean"], a["running_var"], a["weight"],
                              a["bias"],
                              {a["training"].flag(), a["momentum"].real(), a["eps"].real()})),
  OP("layer_norm", layer_norm(a["input"], a["normalized_shape"].shape(), a["weight"], a["bias"],
                              a["eps"].real())),
  OP("rms_norm",
     rms_norm(a["input"], a["normalized_shape"].shape(), a["weight"], a["eps"].maybe_real())),
  OP("group_norm",
     group_norm(a["input"], a["num_groups"].integer(), a["weight"], a["bias"], a["eps"].real())),
  OP("instance_norm", instance_norm(a.input(), a["weight"], a["bias"], a["eps"].real())),
  OP("normalize", normalize(a.input(), {a["p"].real(), a["dim"].dim(), a["eps"].real()})),
  OP("cosine_similarity", cosine_similarity(a.input(), a["other"], a["dim"].dim(), a["eps"].real())),
  OP("scaled_dot_product_attention",
     scaled_dot_product_attention(
         a["query"], a["key"], a["value"],
         {a["attn_mask"], a["is_causal"].flag(), a["scale"].maybe_real(), 0, a["enable_gqa"].flag()})),

  LOSS(cross_entropy,
       {a["ignore_index"].integer(), a["label_smoothing"].real(), reduction_of(a), a["weight"]}),
  LOSS(nll_loss, {a["ignore_index"].integer(), reduction_of(a), a["weight"]}),
  LOSS(mse_loss, reduction_of(a)), LOSS(l1_loss, reduction_of(a)),
  LOSS(huber_loss, reduction_of(a), a["delta"].real()),
  LOSS(smooth_l1_loss, reduction_of(a), a["beta"].real()),
  LOSS(kl_div, reduction_of(a), a["log_target"].flag()),
  LOSS(binary_cross_entropy, {reduction_of(a), a["weight"]}),
  LOSS(binary_cross_entropy_with_logits, {reduction_of(a), a["weight"], a["pos_weight"]}),

  {"layer", layer}, {"optimize", optimize},
};
// clang-format on

}  // namespace

const Table& nn_ops() { return of_networks; }

}  // namespace lockstep::opinfo
