#include <algorithm>
#include <cmath>
#include <limits>

#include <lockstep/autograd/ops/support.h>
#include <lockstep/nn/init.h>
#include <lockstep/nn/sequence.h>

namespace lockstep::nn {
namespace {

void require_sequence(const char* op, const Tensor& input, std::int64_t width, bool batch_first) {
  detail::require_same_float(op, input);
  if (input.dim() != 3 || input.size(2) != width || input.size(batch_first ? 1 : 0) == 0) {
    detail::fail("{}: the input has shape {}, not [{}, {}]", op, input.shape(),
                 batch_first ? "n, length" : "length, n", width);
  }
}

}  // namespace

// ---- recurrent layers ---------------------------------------------------------------------------

Recurrent::Recurrent(const char* name, std::int64_t gates, std::int64_t in, std::int64_t hidden,
                     RecurrentOptions options)
    : name_(name), options_(options) {
  if (std::min({in, hidden, options.num_layers}) < 1) {
    detail::fail("{}: {} layers from a width of {} to {}, but each must be positive", name,
                 options.num_layers, in, hidden);
  }
  detail::require_fraction(name, "dropout", options.dropout);
  const double bound = 1 / std::sqrt(static_cast<double>(hidden));
  const int directions = options.bidirectional ? 2 : 1;
  for (std::int64_t index = 0; index < options.num_layers * directions; ++index) {
    const std::int64_t layer = index / directions;
    const auto drawn = [&](const char* kind, const Shape& shape) {
      return register_parameter(
          fmt::format("{}_l{}{}", kind, layer, index % directions == 1 ? "_reverse" : ""),
          init::uniform_(zeros(shape), -bound, bound));
    };
    const auto bias = [&](const char* kind) {
      return options.bias ? drawn(kind, {gates * hidden}) : Tensor();
    };
    weights_.push_back({drawn("weight_ih", {gates * hidden, layer == 0 ? in : directions * hidden}),
                        drawn("weight_hh", {gates * hidden, hidden}), bias("bias_ih"),
                        bias("bias_hh")});
  }
}

Tensor Recurrent::scan(Cell cell, const Weights& weights, const Tensor& sequence, Tensors& states,
                       bool is_reverse) {
  // The input's terms do not depend on the state, so one product gives those of all the steps.
  Tensors steps = linear(sequence, weights.weight_ih, weights.bias_ih).unbind(0);
  for (std::size_t taken = 0; taken < steps.size(); ++taken) {
    Tensor& step = steps[is_reverse ? steps.size() - 1 - taken : taken];
    states = cell(step, linear(states[0], weights.weight_hh, weights.bias_hh), states);
    step = states[0];
  }
  return stack(steps);
}

Tensors Recurrent::unroll(Cell cell, const Tensor& input, Tensors first_states) const {
  require_sequence(name_, input, weights_[0].weight_ih.size(1), options_.batch_first);
  Tensor sequence = options_.batch_first ? input.transpose(0, 1) : input;
  const Shape state_shape{std::ssize(weights_), sequence.size(1), weights_[0].weight_hh.size(1)};
  for (Tensor& state : first_states) {
    detail::require_shape(name_, "state", state, state_shape);
    if (!state.defined()) state = zeros(state_shape, options_like(input));
  }

  const std::int64_t directions = options_.bidirectional ? 2 : 1;
  std::vector<Tensors> last_states(first_states.size());
  for (std::int64_t layer = 0; layer < options_.num_layers; ++layer) {
    if (layer > 0 && is_training()) sequence = dropout(sequence, options_.dropout);
    Tensors outputs;
    for (std::int64_t index = layer * directions; index < (layer + 1) * directions; ++index) {
      Tensors states;
      for (const Tensor& state : first_states) states.push_back(state.select(0, index));
      outputs.push_back(scan(cell, weights_[index], sequence, states, !outputs.empty()));
      for (std::size_t kind = 0; kind < states.size(); ++kind)
        last_states[kind].push_back(states[kind]);
    }
    sequence = directions == 1 ? outputs[0] : cat(outputs, 2);
  }
  Tensors results{options_.batch_first ? sequence.transpose(0, 1) : sequence};
  for (const Tensors& of_layers : last_states) results.push_back(stack(of_layers));
  return results;
}

LSTM::LSTM(std::int64_t in, std::int64_t hidden, RecurrentOptions options)
    : Recurrent("LSTM", 4, in, hidden, options) {}

LSTM::Result LSTM::forward(const Tensor& input, const Tensor& hidden, const Tensor& cell) const {
  const Cell step = [](const Tensor& from_input, const Tensor& from_hidden, const Tensors& states) {
    return detail::lstm_cell(from_input + from_hidden, states[1]);
  };
  const Tensors results = unroll(step, input, {hidden, cell});
  return {results[0], results[1], results[2]};
}

GRU::GRU(std::int64_t in, std::int64_t hidden, RecurrentOptions options)
    : Recurrent("GRU", 3, in, hidden, options) {}

GRU::Result GRU::forward(const Tensor& input, const Tensor& hidden) const {
  const Cell step = [](const Tensor& from_input, const Tensor& from_hidden, const Tensors& states) {
    const Tensors x = from_input.chunk(3, 1);  // Reset, update and candidate.
    const Tensors h = from_hidden.chunk(3, 1);
    const Tensor candidate = tanh(x[2] + sigmoid(x[0] + h[0]) * h[2]);
    return Tensors{candidate + sigmoid(x[1] + h[1]) * (states[0] - candidate)};
  };
  const Tensors results = unroll(step, input, {hidden});
  return {results[0], results[1]};
}

// ---- attention ----------------------------------------------------------------------------------

MultiheadAttention::MultiheadAttention(std::int64_t width, std::int64_t heads,
                                       MultiheadAttentionOptions options)
    : heads_(heads),
      options_(options),
      out_(add<Linear>("out_proj", width, width, options.bias ? Bias::with : Bias::without)) {
  if (heads < 1 || width < 1 || width % heads != 0) {
    detail::fail("MultiheadAttention: a width of {} does not divide into {} heads", width, heads);
  }
  detail::require_fraction("MultiheadAttention", "dropout", options.dropout);
  in_weight_ =
      register_parameter("in_proj_weight", init::xavier_uniform_(zeros({3 * width, width})));
  if (!options.bias) return;
  in_bias_ = register_parameter("in_proj_bias", zeros({3 * width}));
  init::constant_(out_.bias, 0);
}

/// One mask to add to the scores [n, heads, queries, keys], or an undefined one.
Tensor MultiheadAttention::merged_mask(const AttentionMasks& masks, const Tensor& queries,
                                       std::int64_t keys) const {
  constexpr const char* op = "MultiheadAttention";
  const auto to_add = [&](const Tensor& mask) {
    if (is_floating(mask.dtype())) return mask;
    return masked_fill(zeros(mask.shape(), options_like(queries)), mask,
                       -std::numeric_limits<double>::infinity());
  };
  const std::int64_t count = queries.size(0);
  Tensor merged;
  if (const Tensor& mask = masks.attn_mask; mask.defined()) {
    const Shape each{count * heads_, queries.size(2), keys};
    detail::require_shape(op, "attn_mask", mask, mask.dim() == 2 ? each.erased(0) : each);
    merged = to_add(mask.dim() == 2 ? mask : mask.unflatten(0, {count, heads_}));
  }
  if (const Tensor& mask = masks.key_padding_mask; mask.defined()) {
    detail::require_shape(op, "key_padding_mask", mask, {count, keys});
    const Tensor of_keys = to_add(mask).reshape({count, 1, 1, keys});
    merged = merged.defined() ? merged + of_keys : of_keys;
  }
  return merged;
}

Tensor MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const AttentionMasks& masks) const {
  const int batch = options_.batch_first ? 0 : 1;
  if (query.dim() != 3 || key.dim() != 3 || key.shape() != value.shape() ||
      key.size(batch) != query.size(batch)) {
    detail::fail(
        "MultiheadAttention: queries {}, keys {} and values {} are not one batch of sequences",
        query.shape(), key.shape(), value.shape());
  }
  Tensors projected{query, key, value};
  if (query.is_same(key) && key.is_same(value)) {
    projected = linear(query, in_weight_, in_bias_).chunk(3, 2);
  } else {
    const Tensors weights = in_weight_.chunk(3);
    const Tensors biases = in_bias_.defined() ? in_bias_.chunk(3) : Tensors(3);
    for (std::size_t role = 0; role < 3; ++role)
      projected[role] = linear(projected[role], weights[role], biases[role]);
  }
  for (Tensor& x : projected)
    x = x.unflatten(2, {heads_, x.size(2) / heads_}).permute({batch, 2, 1 - batch, 3});
  const Tensor mixed =
      scaled_dot_product_attention(projected[0], projected[1], projected[2],
                                   {.mask = merged_mask(masks, projected[0], projected[1].size(2)),
                                    .is_causal = masks.is_causal,
                                    .dropout_p = is_training() ? options_.dropout : 0});
  return out_.forward(mixed.transpose(1, 2).transpose(0, batch).flatten(2));
}

}  // namespace lockstep::nn
