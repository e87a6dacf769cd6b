#include <cmath>

#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

using nn::BufferSync;

// ---- How the ranks agree

TEST_F(Reducer, OnlyChangedFloatingBuffersAreAveraged) {
  const Tensor moving = model.register_buffer("moving", zeros({3}, float64));
  const Tensor constant = model.register_buffer("constant", full({3}, 0.1, float64));
  const Tensor counter = model.register_buffer("counter", zeros({}, {Dtype::int64}));
  const Tensor own_buffer = model.register_buffer("own_buffer", zeros({}));
  const Ddp ddp(model, world, {.local = {own_buffer, b}});
  for (int step = 1; step <= 3; ++step) {
    if (rank == last) moving.add_(size);
    counter.fill_(rank);
    own_buffer.fill_(rank);
    ((a + b) * x).backward();
    EXPECT_TRUE(near(moving, step));
    EXPECT_TRUE(near(constant, full({3}, 0.1, float64), 0));
    EXPECT_TRUE(near(counter, rank));
    EXPECT_TRUE(near(own_buffer, rank));
    EXPECT_TRUE(near(b.grad(), step * x_on(rank)));
  }
  EXPECT_EQ(ddp.last_step().exchanges, 1);
}

/// Its forward pass writes one number to a buffer of each kind.
struct Gauges : nn::Module {
  Tensor forward(const Tensor& input) {
    for (const Tensor& buffer : buffers()) buffer.fill_(input.detach().sum().item<double>());
    return input * weight;
  }
  std::vector<double> readings() const {
    std::vector<double> numbers;
    for (const Tensor& buffer : buffers()) numbers.push_back(buffer.to_vector<double>()[1]);
    return numbers;
  }

  const TensorOptions int32{Dtype::int32, home};
  Tensor weight = register_parameter("weight", ones({}, float64));
  Tensor mean = register_buffer("mean", zeros({2}, float64));
  Tensor lowest = register_buffer("lowest", zeros({2}, float64), BufferSync::min);
  Tensor highest = register_buffer("highest", zeros({2}, int32), BufferSync::max);
  Tensor first = register_buffer("first", zeros({2}, int32), BufferSync::rank_zero);
};

TEST_F(Reducer, EachBufferChoosesHowTheRanksWithSamplesAgree) {
  Gauges gauges;
  Ddp ddp(gauges);
  for (const double sign : {1, -1, 1}) {
    ddp.backward(gauges.forward(sign * x), 1 + rank);
    const auto [low, high] = std::minmax({sign * x_on(0), sign * x_on(last)});
    EXPECT_EQ(gauges.readings(), (std::vector{sign * mean_x, low, high, sign}));

    ddp.backward(gauges.forward(sign * x), rank == last ? 5 : 0);
    const double only = sign * x_on(last);
    EXPECT_EQ(gauges.readings(), (std::vector{only, only, only, sign}));

    ddp.backward(gauges.forward(sign * x), 0);
    EXPECT_EQ(gauges.readings(), (std::vector{sign * mean_x, low, high, sign}));
  }
}

TEST_F(Reducer, ShardsAgreeOnEachBufferAsItChooses) {
  Gauges gauges;
  Ddp ddp(gauges);
  const std::vector<double> inputs{4, 2, -50, 9, 50};
  ddp.backward_in_shards({.shards = 5}, [&](int shard) {
    const double input = inputs[shard];
    return ShardLoss{gauges.forward(full({}, input, float64)), std::abs(input) == 50 ? 0.0 : 1.0};
  });
  EXPECT_EQ(gauges.readings(), (std::vector<double>{5, 2, 9, 4}));
}

TEST_F(Reducer, ReplicasThatRanAgreeOnEachBufferAsItChooses) {
  DataParallel<Gauges> parallel([] { return std::make_unique<Gauges>(); },
                                {"cpu:2", "cpu:3", "cpu:4"});
  const auto readings_after = [&](const std::vector<double>& rows) {
    parallel.forward(tensor(rows, {std::ssize(rows)}, {Dtype::float64})).sum().backward();
    return parallel.module().readings();
  };
  EXPECT_EQ(readings_after({4, 2, 9}), (std::vector<double>{5, 2, 9, 4}));
  EXPECT_EQ(readings_after({6, 8}), (std::vector<double>{7, 6, 8, 6}));
  EXPECT_EQ(readings_after({3}), (std::vector<double>{3, 3, 3, 3}));
  EXPECT_EQ(readings_after({4, 2, 9}), (std::vector<double>{5, 2, 9, 4}));
}

TEST_F(Reducer, RanksThatChooseDifferentlyAreRefused) {
  if (size == 1) GTEST_SKIP();
  model.register_buffer("peak", zeros({}), rank == last ? BufferSync::max : BufferSync::mean);
  EXPECT_ERROR(Ddp{model}, "'peak'", "by max");
}

TEST_F(Reducer, ASecondBackwardSeesTheBufferThatItsForwardSaw) {
  const Tensor scale = model.register_buffer("scale", ones({}, float64));
  const Ddp ddp(model);
  const auto times_scale = [&](const Tensor& in) { return in * scale; };
  for (const bool uses_checkpoint : {false, true}) {
    model.zero_grad();
    scale.fill_(x_on(rank));
    const Tensor y = (uses_checkpoint ? builtin_checkpoint(times_scale, a) : a * scale) * x;
    for (int pass = 0; pass < 3; ++pass) y.backward({.retain_graph = true});
    EXPECT_TRUE(near(scale, mean_x));
    EXPECT_TRUE(near(a.grad(), 3 * mean_of([](int on) { return x_on(on) * x_on(on); })));
  }
  const Tensor y = a * scale;
  scale.add_(1);
  EXPECT_ERROR(y.backward(), "changed in place");
}

// ---- Steps that are skipped, or fail

class ReducerRollback : public OnEveryRank {
 public:
  ReducerRollback() { norm.to(home); }

  Tensor loss(bool is_bad) {
    const double third = is_bad && rank == last ? not_a_number : 3 + rank + ++passes;
    return norm.forward(tensor({1, 2, third}, {3, 1}, {.device = home})).pow(3).mean();
  }
  std::vector<double> buffers() const {
    std::vector<double> numbers;
    for (const Tensor& buffer : norm.buffers()) numbers.push_back(buffer.item<double>());
    return numbers;
  }

  nn::BatchNorm1d norm{1};
  int passes = 0;
};

TEST_F(ReducerRollback, ASkippedStepLeavesNoTrace) {
  Ddp ddp(norm, world, {.local = {norm.running_var}});
  optim::Sgd sgd(norm.parameters());
  for (int step = 0; step < 12; ++step) {
    const bool is_bad = step % 4 == 0 || step % 4 == 3;
    const std::vector<double> before = buffers();
    sgd.zero_grad();
    if (const auto local = ddp.no_sync(step < 8); step >= 4) loss(is_bad).backward();
    loss(is_bad && step < 4).backward();
    ASSERT_EQ(ddp.gradients_are_finite(), !is_bad);
    if (!is_bad) sgd.step();
    EXPECT_EQ(buffers() == before, is_bad) << "step " << step;
    EXPECT_TRUE(same_on_every_rank(norm.running_mean));
  }
}

TEST_F(ReducerRollback, SoDoesOneInShardsEvenOnARankWithNoSamples) {
  Ddp ddp(norm);
  for (const bool is_bad : {false, true, false, true}) {
    const std::vector<double> before = buffers();
    norm.zero_grad();
    ddp.backward_in_shards({.shards = size}, [&](int shard) {
      return shard == last ? ShardLoss{loss(is_bad), 3} : ShardLoss{{}, 0};
    });
    ASSERT_EQ(ddp.gradients_are_finite(), !is_bad);
    EXPECT_EQ(buffers() == before, is_bad);
  }
}

TEST_F(ReducerRollback, ClearingGradientsThatNoOptimizerUsedTakesNanOutOfTheBuffers) {
  const Ddp ddp(norm);
  loss(false).backward();
  const std::vector<double> before = buffers();
  norm.zero_grad();
  EXPECT_EQ(buffers(), before);
  loss(true).backward();
  norm.zero_grad();
  EXPECT_EQ(buffers(), before);
}

TEST_F(ReducerRollback, WhatTheUserWroteBeforeTheStepStays) {
  const Ddp ddp(norm);
  norm.load_matching({{"running_mean", Array::full({1}, 7)}});
  loss(true).backward();
  EXPECT_FALSE(ddp.gradients_are_finite());
  EXPECT_TRUE(near(norm.running_mean, 7));

  norm.running_mean.fill_(8);
  norm.zero_grad();
  loss(true).backward();
  EXPECT_FALSE(ddp.gradients_are_finite());
  EXPECT_TRUE(near(norm.running_mean, 8));
}

TEST_F(ReducerRollback, AFailedSynchronisationLeavesNoTrace) {
  const Ddp ddp(norm);
  loss(false).backward();
  const std::vector<double> before = buffers();
  const auto fail_on_last = [&] {
    if (rank == last) throw Error("out of luck");
  };
  EXPECT_ERROR(on_the_way_back(loss(true), fail_on_last).backward(), "out of luck");
  EXPECT_EQ(buffers(), before);
}

}  // namespace
}  // namespace lockstep::test
