// A small network with what sharding must get right: tied, frozen, recomputed and small parameters.
#pragma once

#include "reducer/fixtures.h"

namespace lockstep::test {

struct TiedNet : nn::Module {
  static constexpr std::int64_t width = 72;
  static constexpr std::int64_t words = 101;
  /// About one layer, so that the network is many units.
  static constexpr std::size_t unit_bytes = 24 << 10;

  TiedNet() {
    for (int phase = 0; const Tensor& parameter : parameters()) {
      const NoGrad unrecorded;
      parameter.copy_(waves(parameter.shape(), ++phase).to(Device()) / 8);
    }
    layers[1].weight.requires_grad_(false);
    to(home);
  }

  Tensor forward(const Tensor& ids) {
    Tensor x = tokens.forward(ids);
    for (nn::Linear& layer : layers) {
      const auto run = [&layer](const Tensor& in) { return in + tanh(layer.forward(in)); };
      x = &layer == &layers[2] ? builtin_checkpoint(run, x) : run(x);
    }
    return linear(norm.forward(x), tokens.weight);
  }

  Tensor loss(int step, int rank) {
    const Tensor ids = arange(6, home) * (7 + rank) + step;
    return cross_entropy(forward(ids), ids + 1);
  }

  /// Steps `begin` to `end`, each of `passes` passes.
  void train_steps(DistributedDataParallel& wrapper, optim::Optimizer& optimizer, int begin,
                   int end, int passes = 1) {
    for (int step = begin; step < end; ++step) {
      optimizer.zero_grad();
      for (int pass = 0; pass < passes; ++pass) {
        const auto held = wrapper.no_sync(pass + 1 < passes);
        wrapper.backward(loss(step + (10 * pass), Group::world().rank()), 3 + pass);
      }
      norms.push_back(nn::clip_grad_norm_(parameters(), 0.5).item<double>());
      optimizer.step();
    }
  }

  Tensor all_weights() const {
    Tensors flat;
    for (const Tensor& parameter : parameters())
      flat.push_back(parameter.detach().flatten().clone());
    return cat(flat);
  }

  nn::Embedding& tokens = add<nn::Embedding>("tokens", words, width);
  nn::ModuleList<nn::Linear>& layers = add<nn::ModuleList<nn::Linear>>("layers", 8, width, width);
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", width);
  std::vector<double> norms;  ///< Of each step's gradient.
};

}  // namespace lockstep::test
