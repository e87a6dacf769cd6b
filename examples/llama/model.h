// Llama, with the parameter names of transformers' LlamaForCausalLM and of PEFT's adapters.
#pragma once

#include <cmath>

#include <lockstep/lockstep.h>

#include "config.h"

namespace llama {

using namespace lockstep;

/// A linear layer whose weights mean nothing until they are loaded, with an adapter or without.
struct Projection : nn::Module {
  Projection(std::int64_t in, std::int64_t out, bool has_bias, const Lora& lora = {})
      : weight(register_parameter("weight", zeros({out, in}))) {
    if (has_bias) bias = register_parameter("bias", zeros({out}));
    if (lora.rank == 0) return;
    down = register_parameter("lora_A.weight",
                              nn::init::kaiming_uniform_(zeros({lora.rank, in}), std::sqrt(5)));
    up = register_parameter("lora_B.weight", zeros({out, lora.rank}));
    scale = lora.alpha() / static_cast<double>(lora.rank);
  }

  Tensor forward(const Tensor& x) const {
    const Tensor y = linear(x, weight, bias);
    return down.defined() ? y + linear(scale * linear(x, down), up) : y;
  }

  Tensor weight;
  Tensor bias;
  Tensor down;
  Tensor up;
  double scale = 0;
};

/// The rotation of each position, which all the blocks share.
struct Rotation {
  Tensor cosines;
  Tensor sines;
};

struct Attention : nn::Module {
  Attention(const Config& config, const Lora& lora, double dropout_rate)
      : head_width(config.head_width),
        dropout_p(dropout_rate),
        query(add<Projection>("q_proj", config.width, config.heads * head_width,
                              config.has_qkv_bias, lora)),
        key(add<Projection>("k_proj", config.width, config.key_heads * head_width,
                            config.has_qkv_bias)),
        value(add<Projection>("v_proj", config.width, config.key_heads * head_width,
                              config.has_qkv_bias, lora)),
        out(add<Projection>("o_proj", config.heads * head_width, config.width,
                            config.has_out_bias)) {
    if (!config.norms_queries_and_keys) return;
    query_norm = &add<nn::RMSNorm>("q_norm", head_width, config.epsilon);
    key_norm = &add<nn::RMSNorm>("k_norm", head_width, config.epsilon);
  }

  Tensor forward(const Tensor& x, const Rotation& rotation) const {
    const auto heads_of = [&](const Projection& projection) {
      const Tensor joined = projection.forward(x);
      return joined.unflatten(2, {joined.size(2) / head_width, head_width});
    };
    const auto rotated = [&](const Tensor& heads, nn::RMSNorm* norm) {
      return rotary_embedding(norm != nullptr ? norm->forward(heads) : heads, rotation.cosines,
                              rotation.sines)
          .transpose(1, 2);
    };
    const Tensor mixed = scaled_dot_product_attention(
        rotated(heads_of(query), query_norm), rotated(heads_of(key), key_norm),
        heads_of(value).transpose(1, 2),
        {.is_causal = true, .dropout_p = is_training() ? dropout_p : 0, .enable_gqa = true});
    return out.forward(mixed.transpose(1, 2).flatten(2));
  }

  std::int64_t head_width;
  double dropout_p;
  Projection& query;
  Projection& key;
  Projection& value;
  Projection& out;
  nn::RMSNorm* query_norm = nullptr;
  nn::RMSNorm* key_norm = nullptr;
};

struct Block : nn::Module {
  Block(const Config& config, const Lora& lora, double dropout_rate)
      : norm1(add<nn::RMSNorm>("input_layernorm", config.width, config.epsilon)),
        attention(add<Attention>("self_attn", config, lora, dropout_rate)),
        norm2(add<nn::RMSNorm>("post_attention_layernorm", config.width, config.epsilon)),
        gate(add<Projection>("mlp.gate_proj", config.width, config.inner_width,
                             config.has_mlp_bias)),
        up(add<Projection>("mlp.up_proj", config.width, config.inner_width, config.has_mlp_bias)),
        down(add<Projection>("mlp.down_proj", config.inner_width, config.width,
                             config.has_mlp_bias)) {}

  Tensor forward(Tensor x, const Rotation& rotation) const {
    x = x + attention.forward(norm1.forward(x), rotation);
    const Tensor normed = norm2.forward(x);
    return x + down.forward(silu(gate.forward(normed)) * up.forward(normed));
  }

  nn::RMSNorm& norm1;
  Attention& attention;
  nn::RMSNorm& norm2;
  Projection& gate;
  Projection& up;
  Projection& down;
};

inline bool is_adapter(const std::string& name) { return name.find(".lora_") != std::string::npos; }

struct Model : nn::Module {
  Model(const Config& chosen, const Lora& lora, double dropout_rate)
      : config(chosen),
        tokens(register_parameter("model.embed_tokens.weight",
                                  zeros({config.vocabulary, config.width}))),
        blocks(
            add<nn::ModuleList<Block>>("model.layers", config.layers, config, lora, dropout_rate)),
        norm(add<nn::RMSNorm>("model.norm", config.width, config.epsilon)),
        head(config.ties_output
                 ? tokens
                 : add<Projection>("lm_head", config.width, config.vocabulary, false).weight) {
    for (const auto& [name, parameter] : named_parameters())
      parameter.requires_grad_(lora.rank == 0 || is_adapter(name));
  }

  /// From ids [batch, length] to logits [batch, length, vocabulary].
  Tensor forward(const Tensor& ids) const {
    const Tensor positions =
        arange(ids.size(1), ids.device()).unsqueeze(1);  // The 1 is for the heads.
    const Tensor scales =
        tensor(config.rope_scales, {config.head_width / 2}, {.device = ids.device()});
    const Tensor angles = rotary_angles(positions, config.head_width, config.rope_base) * scales;
    const Rotation rotation{cos(angles), sin(angles)};

    Tensor x =
        config.padding_id ? embedding(ids, tokens, *config.padding_id) : embedding(ids, tokens);
    for (const Block& block : blocks) x = block.forward(x, rotation);
    return linear(norm.forward(x), head);
  }

  Config config;
  Tensor tokens;
  nn::ModuleList<Block>& blocks;
  nn::RMSNorm& norm;
  Tensor head;
};

}  // namespace llama
