// GPT-2, with the parameter names and layouts of transformers' GPT2LMHeadModel.
#pragma once

#include <string>
#include <vector>

#include <lockstep/lockstep.h>

#include "config.h"

namespace gpt2 {

using namespace lockstep;

/// What transformers calls Conv1D: a linear layer whose weight is [in, out].
struct Projection : nn::Module {
  Projection(std::int64_t in, std::int64_t out)
      : weight(register_parameter("weight", zeros({in, out}))),
        bias(register_parameter("bias", zeros({out}))) {}

  Tensor forward(const Tensor& x) const { return matmul(x, weight) + bias; }

  Tensor weight;
  Tensor bias;
};

struct Attention : nn::Module {
  explicit Attention(const Config& config)
      : heads(config.heads),
        qkv(add<Projection>("c_attn", config.width, 3 * config.width)),
        out(add<Projection>("c_proj", config.width, config.width)) {}

  Tensor forward(const Tensor& x) const {
    const Shape by_head{x.size(0), x.size(1), 3 * heads, x.size(2) / heads};
    const Tensors parts = qkv.forward(x).reshape(by_head).transpose(1, 2).split(heads, 1);
    const Tensor mixed =
        scaled_dot_product_attention(parts[0], parts[1], parts[2], {.is_causal = true});
    return out.forward(mixed.transpose(1, 2).reshape(x.shape()));
  }

  std::int64_t heads;
  Projection& qkv;
  Projection& out;
};

struct Block : nn::Module {
  Block(const Config& config, double dropout_rate)
      : approximation(config.gelu),
        ln1(add<nn::LayerNorm>("ln_1", config.width, config.epsilon)),
        attention(add<Attention>("attn", config)),
        ln2(add<nn::LayerNorm>("ln_2", config.width, config.epsilon)),
        up(add<Projection>("mlp.c_fc", config.width, config.inner_width)),
        down(add<Projection>("mlp.c_proj", config.inner_width, config.width)),
        drop(add<nn::Dropout>("drop", dropout_rate)) {}

  Tensor forward(Tensor x) const {
    x = x + drop.forward(attention.forward(ln1.forward(x)));
    return x + drop.forward(down.forward(gelu(up.forward(ln2.forward(x)), approximation)));
  }

  GeluApproximation approximation;
  nn::LayerNorm& ln1;
  Attention& attention;
  nn::LayerNorm& ln2;
  Projection& up;
  Projection& down;
  nn::Dropout& drop;
};

/// Its weights mean nothing until they are loaded.
struct Model : nn::Module {
  Model(const Config& config, double dropout_rate)
      : tokens(
            register_parameter("transformer.wte.weight", zeros({config.vocabulary, config.width}))),
        positions(
            register_parameter("transformer.wpe.weight", zeros({config.positions, config.width}))),
        drop(add<nn::Dropout>("drop", dropout_rate)) {
    for (int layer = 0; layer < config.layers; ++layer) {
      blocks.append<Block>(config, dropout_rate);
    }
    ln = &add<nn::LayerNorm>("transformer.ln_f", config.width, config.epsilon);
  }

  /// From ids [batch, length] to logits [batch, length, vocabulary].
  Tensor forward(const Tensor& ids) {
    const Tensor x = drop.forward(embedding(ids, tokens) + positions.slice(0, 0, ids.size(1)));
    return linear(ln->forward(blocks.forward(x)), tokens);  // The output layer is tied.
  }

  Tensor tokens;
  Tensor positions;
  nn::Dropout& drop;
  nn::Sequential& blocks = add<nn::Sequential>("transformer.h");
  nn::LayerNorm* ln;
};

}  // namespace gpt2
