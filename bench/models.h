// Classifiers of 28 by 28 images that exist only to be timed.
#pragma once

#include <chrono>
#include <string>
#include <thread>

#include <lockstep/lockstep.h>

namespace bench {

using namespace lockstep;

constexpr int pixels = 28 * 28;
constexpr int classes = 10;

struct Model : nn::Module {
  virtual Tensor forward(const Tensor& images) = 0;
  virtual std::size_t bucket_bytes() const { return 0; }
};

struct Mlp : Model {
  explicit Mlp(int width)
      : fc1(add<nn::Linear>("fc1", pixels, width)),
        fc2(add<nn::Linear>("fc2", width, width)),
        fc3(add<nn::Linear>("fc3", width, classes)) {}

  Tensor forward(const Tensor& images) override {
    return fc3.forward(relu(fc2.forward(relu(fc1.forward(images.flatten(1))))));
  }

  nn::Linear& fc1;
  nn::Linear& fc2;
  nn::Linear& fc3;
};

/// Halves the image and doubles the channels.
struct ResidualBlock : nn::Module {
  explicit ResidualBlock(int in)
      : conv1(add<nn::Conv2d>("conv1", in, 2 * in, 3, Conv2dOptions{.stride = 2, .padding = 1})),
        bn1(add<nn::BatchNorm2d>("bn1", 2 * in)),
        conv2(add<nn::Conv2d>("conv2", 2 * in, 2 * in, 3, Conv2dOptions{.padding = 1})),
        bn2(add<nn::BatchNorm2d>("bn2", 2 * in)),
        skip(add<nn::Conv2d>("skip", in, 2 * in, 1, Conv2dOptions{.stride = 2})) {}

  Tensor forward(const Tensor& x) {
    return silu(bn2.forward(conv2.forward(silu(bn1.forward(conv1.forward(x))))) + skip.forward(x));
  }

  nn::Conv2d& conv1;
  nn::BatchNorm2d& bn1;
  nn::Conv2d& conv2;
  nn::BatchNorm2d& bn2;
  nn::Conv2d& skip;
};

/// As in peer/workloads.py. No kernel is tuned on it, so it shows what a user's own model gets.
struct ResNet : Model {
  explicit ResNet(int width)
      : stem(add<nn::Conv2d>("stem", 1, width, 5, Conv2dOptions{.padding = 2})),
        block1(add<ResidualBlock>("block1", width)),
        block2(add<ResidualBlock>("block2", 2 * width)),
        head(add<nn::Linear>("head", 4 * width, classes)) {}

  Tensor forward(const Tensor& images) override {
    const Tensor features = block2.forward(block1.forward(silu(stem.forward(images))));
    return head.forward(adaptive_avg_pool2d(features, 1).flatten(1));
  }

  nn::Conv2d& stem;
  ResidualBlock& block1;
  ResidualBlock& block2;
  nn::Linear& head;
};

/// A linear layer with a great many biases, so that the cost of each tensor is all that counts.
struct SmallTensors : Model {
  explicit SmallTensors(int count) {
    for (int index = 0; index < count; ++index) {
      biases.push_back(register_parameter("bias" + std::to_string(index), zeros({classes})));
    }
  }

  Tensor forward(const Tensor& images) override {
    Tensor sum = zeros({classes});
    for (const Tensor& bias : biases) sum = sum + bias;
    return head.forward(images.flatten(1)) + sum;
  }

  nn::Linear& head = add<nn::Linear>("head", pixels, classes);
  Tensors biases;
};

/// Stands for a layer with a large weight. It sleeps where a layer would compute.
struct Nap final : Function {
  static constexpr std::chrono::milliseconds forward_time{8};

  std::string name() const override { return "Nap"; }
  Tensors forward(const Tensors& inputs) override {
    save_for_backward({inputs[1]});
    std::this_thread::sleep_for(forward_time);
    return {inputs[0].clone()};
  }
  Tensors backward(const Tensors& grad_outputs) override {
    std::this_thread::sleep_for(2 * forward_time);
    return {grad_outputs[0], zeros_like(saved_tensors()[0])};
  }
};

/// It needs hardly any processor, so one machine can stand for many hosts that each have their own.
struct Sleeper : Model {
  explicit Sleeper(int layers) {
    for (int layer = 0; layer < layers; ++layer) {
      weights.push_back(register_parameter("weight" + std::to_string(layer), zeros({256, 256})));
    }
  }

  Tensor forward(const Tensor& images) override {
    Tensor x = images.flatten(1).slice(1, 0, classes);
    for (const Tensor& weight : weights) x = apply<Nap>({x, weight})[0];
    return x;
  }
  /// A layer in each, alone as on a network, so that its trace shows when each is ready.
  std::size_t bucket_bytes() const override { return 1; }

  Tensors weights;
};

}  // namespace bench
