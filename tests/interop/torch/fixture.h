// What the tests of the LibTorch adapter share. Each rank also plays the whole job on a module that
// is not wrapped, which gives the answer.
#pragma once

#include <torch/torch.h>

#include <functional>
#include <optional>
#include <string>

#include <lockstep/interop/torch.h>

#include "support/expect.h"

namespace lockstep::test {

using libtorch::DistributedDataParallel;

/// Values that every rank can work out for itself.
inline torch::Tensor waves(at::IntArrayRef shape, double phase) {
  const auto index = torch::arange(c10::multiply_integers(shape), torch::kDouble);
  return (phase + 1.7 * index).sin().view(shape);
}

/// Converts the module to float64, and gives it weights that depend on `seed` alone.
inline void initialise(torch::nn::Module& module, double seed = 0) {
  module.to(torch::kDouble);
  for (const torch::Tensor& parameter : module.parameters()) {
    parameter.detach().copy_(waves(parameter.sizes(), ++seed));
  }
}

/// Four layers, of which a loss may take any.
struct Layers : torch::nn::Module {
  explicit Layers(double seed = 0) {
    for (const char* label : {"a", "b", "c", "d"}) {
      layers.emplace_back(register_module(label, torch::nn::Linear(3, 3)));
    }
    initialise(*this, seed);
  }

  torch::Tensor through(const std::string& path, torch::Tensor x) {
    for (const char label : path) x = layers[label - 'a'](x).tanh();
    return x;
  }
  torch::Tensor loss(const std::string& path, double phase, std::int64_t rows = 2) {
    return through(path, waves({rows, 3}, phase)).square().mean();
  }
  torch::Tensor& weight(char label) { return layers[label - 'a']->weight; }

  std::vector<torch::nn::Linear> layers;
};

inline testing::AssertionResult near(const torch::Tensor& actual, const torch::Tensor& expected) {
  if (actual.defined() == expected.defined() &&
      (!actual.defined() || torch::allclose(actual, expected.to_dense(), 1e-9, 1e-12))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << actual << ", expected " << expected;
}

inline testing::AssertionResult same_gradients(const torch::nn::Module& ours,
                                               const torch::nn::Module& alone) {
  const auto expected = alone.named_parameters();
  for (const auto& item : ours.named_parameters()) {
    auto result = near(item->grad(), expected[item.key()].grad());
    if (!result) return result << " for " << item.key();
  }
  return testing::AssertionSuccess();
}

class LibTorch : public testing::Test {
 public:
  LibTorch() { torch::set_num_threads(1); }

  /// A plain backward of `loss(module, rank)`, and what it should come to.
  template <class Model>
  void backward(Model& wrapped, Model& reference, const auto& loss) const {
    loss(wrapped, rank).backward();
    for (int other = 0; other < size; ++other) (loss(reference, other) / size).backward();
  }
  void backward(const std::string& path, double phase = 0) {
    backward(ours, alone, [&](Layers& net, int own) { return net.loss(path, phase + own); });
  }
  void zero_grad(bool set_to_none = true) {
    ours.zero_grad(set_to_none);
    alone.zero_grad(set_to_none);
  }

  const Group world = Group::world();
  const int rank = world.rank();
  const int size = world.size();
  const int last = size - 1;
  const std::string last_rank = "rank " + std::to_string(last);
  Layers ours{static_cast<double>(rank)};
  Layers alone;
  std::optional<DistributedDataParallel> ddp{std::in_place, ours, world,
                                             libtorch::DdpOptions{.bucket_bytes = 1}};
};

}  // namespace lockstep::test
