// Replicas stay identical only if ranks with AVX2 and with AVX-512 compute the same bits.
#include <lockstep/lockstep.h>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

TEST(MixedVectors, GiveTheSameBitsAtEveryLength) {
  for (std::int64_t length = 1; length <= 70; ++length) {
    SCOPED_TRACE(length);
    const Tensor x = randn({9, length}, Generator(length)).requires_grad_();
    const Tensor w = randn({length, length}, Generator(1000 + length)).requires_grad_();
    optim::AdamW adam({w});
    optim::Sgd sgd({x}, {.momentum = 0.9, .weight_decay = 0.1});
    const Tensor y = softmax(layer_norm(gelu(linear(x, w)), {length}), 1);
    (y * x).sum().backward();
    const Tensor norm = nn::clip_grad_norm_({x, w}, 0.01);
    adam.step();
    sgd.step();
    for (const Tensor& result : {y, norm, x.grad(), w.grad(), x, w}) {
      EXPECT_TRUE(same_on_every_rank(result));
    }
  }
}

TEST(MixedVectors, GiveTheSameBitsInTheKernelsOfRealModels) {
  for (const std::int64_t width : {1, 3, 8, 13, 16, 24, 37}) {
    const Generator generator(width);
    const Tensor x = randn({2, width, 12, 14}, generator).requires_grad_();
    const auto filters = [&](std::int64_t in) {
      return randn({width, in, 3, 3}, generator).requires_grad_();
    };
    const Tensors inputs{x, filters(width), filters(1)};
    nn::LSTM lstm(14, width);
    for (const Tensor& parameter : lstm.parameters())
      parameter.detach().copy_(randn(parameter.shape(), generator));
    const Tensor images = conv2d(x, inputs[1], {}, {.padding = 1});
    const Tensors outputs{images,
                          conv2d(x, inputs[1], {}, {.stride = 2}),
                          conv2d(x, inputs[2], {}, {.groups = width}),
                          group_norm(x, 1),
                          group_norm(images, width),
                          rfft2(x),
                          lstm.forward(x.flatten(0, 1)).output,
                          interpolate(images, {.size = {17, 9}, .mode = InterpolationMode::linear}),
                          sin(x) + softplus(x),
                          elu(x),
                          tanh(x),
                          hardswish(x),
                          log(abs(x)),
                          abs(x).pow(0.3)};
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      SCOPED_TRACE(testing::Message() << "output " << index << " at a width of " << width);
      const Tensor& y = outputs[index];
      EXPECT_TRUE(same_on_every_rank(y));
      for (const Tensor& gradient :
           grad({(y * y).sum()}, inputs, {.retain_graph = true, .allow_unused = true})) {
        EXPECT_TRUE(!gradient.defined() || same_on_every_rank(gradient));
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::test
