// The shortcuts for a weight that is used many times, against a recorded backward, which takes
// none.
#include <gtest/gtest.h>

#include <lockstep/lockstep.h>

#include "ops/close.h"

namespace lockstep::test {
namespace {

/// Each step has that many rows. The weight is also used in ways that are no product.
Tensor recurrent_loss(const Tensor& weight, const std::vector<std::int64_t>& rows) {
  Tensor state = ones({1, weight.size(0)}, options_like(weight));
  Tensor loss = weight.sum();
  for (const std::int64_t count : rows) {
    const Tensor x =
        state.mean(0) + randn({count, weight.size(0)}, Generator(count)).to(weight.dtype());
    state = tanh(count % 2 == 0 ? linear(x, weight) : matmul(x, weight));
    if (count == 3) state = state + embedding(arange(count), weight) + weight.select(1, 5);
    loss = loss + state.pow(2).sum();
  }
  return loss + weight.pow(2).mean();
}

TEST(ReusedWeights, GetTheSumOfEveryProduct) {
  std::vector<std::int64_t> ragged{3, 1, 16, 100, 2};
  for (int step = 0; step < 60; ++step) ragged.push_back(1 + step * 7 % 20);
  for (const auto& rows : {ragged, {2, 2}, {16, 16, 16, 1, 1}, {1, 1, 1, 1, 16}}) {
    const Tensor leaf = (randn({90, 90}, {Dtype::float64}) / 10).requires_grad_();
    for (const bool is_leaf : {true, false}) {
      const auto loss = [&] { return recurrent_loss(is_leaf ? leaf : leaf.t(), rows); };
      const Tensor expected = grad({loss()}, {leaf}, {.create_graph = true})[0];
      EXPECT_TRUE(are_close(grad({loss()}, {leaf})[0], expected, 1e-10));
      leaf.set_grad({});
      loss().backward();
      EXPECT_TRUE(are_close(leaf.grad(), expected, 1e-10));
    }
  }
}

TEST(ReusedWeights, AreWholeWhenAHookSeesThem) {
  const Tensor weight = (randn({90, 90}, {Dtype::float64}) / 10).requires_grad_();
  const std::vector<std::int64_t> rows(9, 4);
  const Tensor expected = grad({recurrent_loss(weight, rows)}, {weight}, {.create_graph = true})[0];
  Tensors seen;
  weight.register_hook([&](const Tensor& gradient) { return seen.emplace_back(gradient.clone()); });
  recurrent_loss(weight, rows).backward();
  EXPECT_TRUE(are_close(seen, {expected}, 1e-10));
}

}  // namespace
}  // namespace lockstep::test
