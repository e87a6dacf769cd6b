// Layers over sequences, with PyTorch's parameter names and starting values.
#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/nn/layers.h>

namespace lockstep::nn {

struct RecurrentOptions {
  std::int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;  ///< Sequences are [n, length, width], and not [length, n, width].
  double dropout = 0;        ///< Between layers.
  bool bidirectional = false;
};

/// What LSTM and GRU share. A state is [layers directions, n, hidden], and zeros unless given.
class Recurrent : public Module {
 protected:
  /// Takes one step. It gets the gates' terms from the input and from the first state, which is the
  /// hidden one, and then all the states.
  using Cell = Tensors (*)(const Tensor& from_input, const Tensor& from_hidden,
                           const Tensors& states);

  Recurrent(const char* name, std::int64_t gates, std::int64_t in, std::int64_t hidden,
            RecurrentOptions);
  /// The output, followed by the last states.
  Tensors unroll(Cell, const Tensor& input, Tensors first_states) const;

 private:
  /// One layer in one direction.
  struct Weights {
    Tensor weight_ih;
    Tensor weight_hh;
    Tensor bias_ih;
    Tensor bias_hh;
  };

  /// Runs one layer in one direction, and leaves its last states in `states`.
  static Tensor scan(Cell, const Weights&, const Tensor& sequence, Tensors& states,
                     bool is_reverse);

  const char* name_;
  RecurrentOptions options_;
  std::vector<Weights> weights_;
};

struct LSTM : Recurrent {
  struct Result {
    Tensor output;
    Tensor hidden;
    Tensor cell;
  };

  LSTM(std::int64_t in, std::int64_t hidden, RecurrentOptions = {});
  Result forward(const Tensor& input, const Tensor& hidden = {}, const Tensor& cell = {}) const;
};

struct GRU : Recurrent {
  struct Result {
    Tensor output;
    Tensor hidden;
  };

  GRU(std::int64_t in, std::int64_t hidden, RecurrentOptions = {});
  Result forward(const Tensor& input, const Tensor& hidden = {}) const;
};

struct MultiheadAttentionOptions {
  double dropout = 0;
  bool bias = true;
  bool batch_first = false;
};

/// As in PyTorch's layer, and unlike in AttentionOptions, a boolean mask is true where a query may
/// not look. A floating-point one is added to the scores.
struct AttentionMasks {
  Tensor key_padding_mask = {};  ///< [n, keys]
  Tensor attn_mask = {};         ///< [queries, keys] or [n heads, queries, keys]
  bool is_causal = false;
};

class MultiheadAttention : public Module {
 public:
  MultiheadAttention(std::int64_t width, std::int64_t heads, MultiheadAttentionOptions = {});
  /// The output alone, as with PyTorch's `need_weights=False`.
  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionMasks& = {}) const;

 private:
  Tensor merged_mask(const AttentionMasks&, const Tensor& queries, std::int64_t keys) const;

  std::int64_t heads_;
  MultiheadAttentionOptions options_;
  Tensor in_weight_;
  Tensor in_bias_;
  Linear& out_;
};

}  // namespace lockstep::nn
