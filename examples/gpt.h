// A small transformer that predicts the next byte of a text.
#pragma once

#include <string>
#include <vector>

#include <lockstep/lockstep.h>

namespace gpt {

using namespace lockstep;

struct Sizes {
  std::int64_t context = 64;
  std::int64_t vocabulary = 256;
  std::int64_t width = 128;
  std::int64_t heads = 4;
  int layers = 4;
};

struct Block : nn::Module {
  Block(double dropout_rate, const Sizes& sizes)
      : width(sizes.width), heads(sizes.heads), drop(add<nn::Dropout>("drop", dropout_rate)) {}

  Tensor forward(Tensor x) {
    x = x + drop.forward(proj.forward(attend(ln1.forward(x))));
    return x + drop.forward(down.forward(gelu(up.forward(ln2.forward(x)))));
  }

  Tensor attend(const Tensor& x) {
    Tensors parts = qkv.forward(x).split(width, 2);
    for (Tensor& part : parts) {
      part = part.reshape({x.size(0), x.size(1), heads, width / heads}).transpose(1, 2);
    }
    const Tensor mixed =
        scaled_dot_product_attention(parts[0], parts[1], parts[2], {.is_causal = true});
    return mixed.transpose(1, 2).reshape(x.shape());
  }

  std::int64_t width;
  std::int64_t heads;
  nn::LayerNorm& ln1 = add<nn::LayerNorm>("ln1", width);
  nn::Linear& qkv = add<nn::Linear>("qkv", width, 3 * width);
  nn::Linear& proj = add<nn::Linear>("proj", width, width);
  nn::LayerNorm& ln2 = add<nn::LayerNorm>("ln2", width);
  nn::Linear& up = add<nn::Linear>("up", width, 4 * width);
  nn::Linear& down = add<nn::Linear>("down", 4 * width, width);
  nn::Dropout& drop;
};

struct Gpt : nn::Module {
  explicit Gpt(double dropout_rate, const Sizes& chosen = {}) : sizes(chosen) {
    for (int layer = 0; layer < sizes.layers; ++layer) {
      blocks.push_back(&add<Block>("blocks." + std::to_string(layer), dropout_rate, sizes));
    }
    ln = &add<nn::LayerNorm>("ln", sizes.width);
    for (const Tensor& parameter : parameters()) {
      if (parameter.dim() > 1) nn::init::normal_(parameter, 0, 0.02);
    }
  }

  /// From bytes [batch, length] to logits [batch, length, vocabulary].
  Tensor forward(const Tensor& ids) {
    Tensor x = tokens.forward(ids) + positions.forward(arange(ids.size(1), ids.device()));
    for (Block* block : blocks) {
      const auto run = [block](const Tensors& in) { return Tensors{block->forward(in[0])}; };
      x = (checkpoints_blocks ? checkpoint(run, {x}) : run({x}))[0];
    }
    return linear(ln->forward(x), tokens.weight);  // The output layer is tied to the embedding.
  }

  Tensor loss(const Tensor& ids, const Tensor& next_ids) {
    return cross_entropy(forward(ids).flatten(0, 1), next_ids.flatten());
  }

  Sizes sizes;
  nn::Embedding& tokens = add<nn::Embedding>("tokens", sizes.vocabulary, sizes.width);
  nn::Embedding& positions = add<nn::Embedding>("positions", sizes.context, sizes.width);
  std::vector<Block*> blocks;
  nn::LayerNorm* ln;
  bool checkpoints_blocks = false;  ///< Activation checkpointing, which trades time for memory.
};

}  // namespace gpt
