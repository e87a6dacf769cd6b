// Counts what a training step asks of a GPU, on the stand-in for CUDA.
#pragma once

#include <cuda_host.h>

#include <functional>
#include <memory>

#include <lockstep/lockstep.h>

#include "gpt.h"

namespace step_cost {

using namespace lockstep;

struct Bottleneck : nn::Module {
  Bottleneck(std::int64_t in, std::int64_t width, std::int64_t stride) {
    append_convolution(body, in, width, 1, 1).append<nn::ReLU>();
    append_convolution(body, width, width, 3, stride).append<nn::ReLU>();
    append_convolution(body, width, 4 * width, 1, 1);
    if (stride != 1 || in != 4 * width) append_convolution(shortcut, in, 4 * width, 1, stride);
  }

  static nn::Sequential& append_convolution(nn::Sequential& layers, std::int64_t in,
                                            std::int64_t out, std::int64_t kernel,
                                            std::int64_t stride) {
    layers.append<nn::Conv2d>(
        in, out, kernel, Conv2dOptions{.stride = stride, .padding = kernel / 2}, nn::Bias::without);
    layers.append<nn::BatchNorm2d>(out);
    return layers;
  }

  Tensor forward(const Tensor& x) { return relu(body.forward(x) + shortcut.forward(x)); }

  nn::Sequential& body = add<nn::Sequential>("body");
  nn::Sequential& shortcut = add<nn::Sequential>("shortcut");
};

/// With the default width it is torchvision's.
struct ResNet50 : nn::Module {
  explicit ResNet50(std::int64_t width = 64) : head(add<nn::Linear>("head", 32 * width, 1000)) {
    Bottleneck::append_convolution(stem, 3, width, 7, 2);
    std::int64_t channels = width;
    for (const int depth : {3, 4, 6, 3}) {
      for (int block = 0; block < depth; ++block) {
        const std::int64_t stride = block == 0 && channels > width ? 2 : 1;
        blocks.append<Bottleneck>(channels, width, stride);
        channels = 4 * width;
      }
      width *= 2;
    }
  }

  Tensor loss(const Tensor& images, const Tensor& labels) {
    const Tensor x = max_pool2d(relu(stem.forward(images)), 3, {.stride = 2, .padding = 1});
    return cross_entropy(head.forward(adaptive_avg_pool2d(blocks.forward(x), 1).flatten(1)),
                         labels);
  }

  nn::Linear& head;
  nn::Sequential& stem = add<nn::Sequential>("stem");
  nn::Sequential& blocks = add<nn::Sequential>("blocks");
};

struct Cost {
  std::int64_t launches;
  std::int64_t waits;
};

inline Cost cost_of(const std::function<void()>& step) {
  const Cost before{cuda_host::launches(), cuda_host::host_synchronizations()};
  step();
  return {cuda_host::launches() - before.launches,
          cuda_host::host_synchronizations() - before.waits};
}

/// One step in bfloat16, from the copy of the batch to the update.
template <class Model>
void take_step(Model& model, optim::Optimizer& optimizer, const Tensor& inputs,
               const Tensor& targets, std::optional<double> max_norm) {
  optimizer.zero_grad();
  const Tensor loss = [&] {
    const Autocast mixed;
    return model.loss(inputs.to(Device("cuda:0")), targets.to(Device("cuda:0")));
  }();
  loss.backward();
  if (max_norm) nn::clip_grad_norm_(model.parameters(), *max_norm);
  optimizer.step();
}

}  // namespace step_cost
