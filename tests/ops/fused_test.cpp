// The edges of the fused kernels. Their ordinary cases are in large_test.cpp.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include <lockstep/array/core/access.h>
#include <lockstep/autograd/grad.h>
#include <lockstep/autograd/inspect.h>
#include <lockstep/autograd/ops.h>

#include "ops/close.h"
#include "ops/table.h"

namespace lockstep::test {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

TEST(Convolution3x3, KeepsNanToTheWindowsThatHoldIt) {
  const Tensor images = randn({3, 8, 11, 9});
  images.select(0, 1).select(0, 3).select(0, 4).select(0, 8).fill_(not_a_number);
  const Tensor weight = randn({16, 8, 3, 3});
  const Tensor found = conv2d(images, weight, {}, {.padding = 1});
  EXPECT_EQ(logical_not(isfinite(found)).sum().item<int>(), 16 * 3 * 2);
  EXPECT_TRUE(are_close(
      found, conv2d(images.to(Dtype::float64), weight.to(Dtype::float64), {}, {.padding = 1}),
      1e-4));
}

TEST(Convolution3x3, HasSecondDerivatives) {
  const auto second_derivatives = [](Dtype dtype) {
    const Generator generator(3);
    const Tensors inputs{randn({3, 8, 11, 9}, generator).to(dtype).requires_grad_(),
                         (randn({8, 8, 3, 3}, generator) / 8).to(dtype).requires_grad_()};
    const Tensor loss = tanh(conv2d(inputs[0], inputs[1], {}, {.padding = 1})).sum();
    const Tensors first = grad({loss}, inputs, {.create_graph = true});
    return grad({first[0].pow(2).mean() + first[1].pow(2).mean()}, inputs);
  };
  EXPECT_TRUE(
      are_close(second_derivatives(Dtype::float32), second_derivatives(Dtype::float64), 1e-3));
}

TEST(FusedAttention, KeepsNanToItsQueryAndGivesZerosWhereNothingIsSeen) {
  const Tensor query = randn({40, 6});
  query.select(0, 33).select(0, 2).fill_(not_a_number);
  const Tensor sees = (arange(40) != 35).unsqueeze(1);
  const Tensor found =
      scaled_dot_product_attention(query, randn({9, 6}), ones({9, 1}), {.mask = sees});
  std::vector<double> expected(40, 1);
  expected[33] = not_a_number;
  expected[35] = 0;
  EXPECT_TRUE(holds(found, expected, 1e-6));
}

TEST(FusedMaxPool, SendsEvenAnInfiniteGradientToTheFirstMaximumAlone) {
  for (const int stride : {2, 1}) {
    const Tensor images = ones({1, 43, 2, 2});
    images.select(1, 40).select(1, 1).select(1, 0).fill_(not_a_number);
    images.requires_grad_();
    const Tensor pooled = max_pool2d(images, 2, {.stride = stride});
    const Tensor found = gradients({pooled}, {images}, {full(pooled.shape(), INFINITY)})[0];
    std::vector<double> expected(images.numel());
    for (std::size_t channel = 0; channel < 43; ++channel) {
      expected[4 * channel + (channel == 40 ? 2 : 0)] = INFINITY;
    }
    EXPECT_TRUE(holds(found, expected));
  }
}

TEST(BatchNormInOnePass, StaysAccurateWhenTheFirstRowsMislead) {
  const Tensor x = randn({8192, 3}) + 1e4;
  x.slice(0, 0, 512).add_(300);
  x.select(1, 2).fill_(0.1);
  const Tensor wide = x.to(Dtype::float64);
  const Tensor variance = ones({3});
  batch_norm(x, zeros({3}), variance, {}, {}, {.momentum = 1});
  EXPECT_TRUE(are_close(variance, (wide - wide.mean(0)).pow(2).sum(0) / 8191, 1e-5));
  EXPECT_GE(variance.min().item<double>(), 0);
}

TEST(OverwrittenGradients, PassThroughViewsAndActivationsInOnePieceOfMemory) {
  const Tensor x = (arange(4) - 1.5).requires_grad_();
  const Tensor y = relu(relu(x).reshape({2, 2})).flatten();
  std::uint64_t storage = 0;
  y.register_hook([&](const Tensor& gradient) {
    storage = detail::ArrayAccess::storage(gradient)->serial;
    return Tensor();
  });
  (y * 2).sum().backward();
  EXPECT_TRUE(holds(x.grad(), {0, 0, 2, 2}));
  EXPECT_EQ(detail::ArrayAccess::storage(x.grad())->serial, storage);
}

TEST(OverwrittenGradients, AreNeverOnesThatCanStillBeSeen) {
  const Tensor x = (arange(4) - 1.5).requires_grad_();
  const std::vector<double> doubled(4, 2);

  const Tensor seed = full({4}, 2);
  relu(x).backward(seed);
  relu(x).reshape({2, 2}).backward(seed.reshape({2, 2}));
  EXPECT_TRUE(holds(seed, doubled));

  // Both terms of a sum get the same gradient.
  EXPECT_TRUE(holds(grad({((relu(x) + relu(-x)) * 2).sum()}, {x})[0], {-2, -2, 2, 2}));

  const Tensor crossed = relu(x).reshape({2, 2}) + relu(-x).reshape({2, 2});
  EXPECT_TRUE(holds(grad({(crossed * 2).sum()}, {x})[0], {-2, -2, 2, 2}));

  const Tensor wanted = relu(x);
  EXPECT_TRUE(holds(grad({(wanted * 2).sum()}, {wanted, x})[0], doubled));

  Tensor seen;
  const Tensor hooked = relu(x);
  const auto hook = hooked.grad_fn()->register_hook([&](const Tensors&, const Tensors& given) {
    seen = given[0];
    return Tensors();
  });
  (hooked * 2).sum().backward();
  EXPECT_TRUE(holds(seen, doubled));

  seen = {};
  const BackwardObserver observer([&](const BackwardEvent& event) {
    if (event.grad_inputs != nullptr && event.function.name() == "relu")
      seen = event.grad_outputs[0];
  });
  (relu(x) * 2).sum().backward();
  EXPECT_TRUE(holds(seen, doubled));
}

}  // namespace
}  // namespace lockstep::test
