#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

TEST_F(Reducer, AStepOnUnsynchronisedGradientsIsAnError) {
  Ddp ddp(model);
  optim::Sgd sgd(model.parameters(), {.lr = 1});
  {
    const auto local = ddp.no_sync();
    (b * x).backward();
  }
  EXPECT_ERROR(sgd.step(), "'b' has not been synchronised");
  (a * x).backward();
  sgd.step();
  EXPECT_TRUE(near(b, 3 - mean_x));
}

TEST_F(Reducer, AllRanksAgreeOnWhetherGradientsAreFinite) {
  const Ddp ddp(model, world, {.local = {b}});
  EXPECT_TRUE(ddp.gradients_are_finite());
  for (const Tensor& weight : {a, b}) {
    for (const double factor : {1e300, std::numeric_limits<double>::infinity(), not_a_number}) {
      model.zero_grad();
      (a + b + weight * (rank == last ? factor : 1)).backward();
      EXPECT_EQ(ddp.gradients_are_finite(), std::isfinite(factor));
    }
  }
}

TEST_F(Reducer, TheChecksumNamesTheParameterThatDiffers) {
  if (size == 1) GTEST_SKIP();
  const Ddp ddp(model, world, {.checksum_interval = 2});
  (a * x).backward();
  (a * x).backward();
  if (rank == last) b.detach().add_(1e-15);
  (a * x).backward();
  EXPECT_GROUP_ERROR((a * x).backward(), "replicas differ", "'b'", last_rank);
}

TEST_F(Reducer, AShortRunIsCheckedToo) {
  if (size == 1) GTEST_SKIP();
  const Ddp ddp(model);
  optim::Sgd sgd(model.parameters(), {.lr = rank == last ? 0.2 : 0.1});
  (a * x).backward();
  ddp.check_replicas();
  sgd.step();
  EXPECT_GROUP_ERROR(ddp.check_replicas(), "replicas differ", "'a'", last_rank);
  EXPECT_GROUP_ERROR((a * x).backward(), "replicas differ", "'a'", last_rank);
}

TEST_F(Reducer, GradientsThatAreSetByHandAreChecked) {
  if (size == 1) GTEST_SKIP();
  const Ddp ddp(model);
  optim::Sgd sgd(model.parameters(), {.lr = 1});
  const auto train = [&](int steps, bool averages) {
    for (int step = 0; step < steps; ++step) {
      const Tensor gradient = grad({b * x}, {b})[0].clone();
      if (averages) world.all_reduce(gradient, ReduceOp::mean);
      b.set_grad(gradient);
      sgd.step();
    }
  };
  train(60, true);
  EXPECT_TRUE(near(b, 3 - 60 * mean_x));
  EXPECT_GROUP_ERROR(train(50, false), "step: the replicas differ", "'b'");
}

TEST_F(Reducer, ShardsAreCheckedAndMustHaveTheSameSettings) {
  if (size == 1) GTEST_SKIP();
  Ddp ddp(model);
  const auto forward = [&](int /*shard*/) { return ShardLoss{a * x, 1}; };
  EXPECT_ERROR(ddp.backward_in_shards({4, rank == last ? 2U : 1U}, forward), "seed 1", "seed 2");
  EXPECT_ERROR(ddp.backward_in_shards({rank == last ? 5 : 4}, forward), "4 shards", "5 shards");
  ddp.backward_in_shards({4}, forward);
  if (rank == last) b.detach().add_(1);
  EXPECT_GROUP_ERROR(ddp.backward_in_shards({4}, forward), "replicas differ", "'b'");
}

TEST_F(Reducer, AWeightThatIsAssignedBeforeWrappingIsSynchronised) {
  nn::Sequential net;
  auto& first = net.append<nn::Linear>(1, 1, nn::Bias::without);
  auto& second = net.append<nn::Linear>(1, 1, nn::Bias::without);
  second.weight = first.weight = full({1, 1}, 3 + rank, float64).requires_grad_();
  const Ddp ddp(net);
  net.forward(x.reshape({1, 1})).backward();
  EXPECT_TRUE(near(second.weight.grad(), 6 * mean_x));
}

TEST_F(Reducer, OneThatIsAssignedAfterwardsIsRefused) {
  nn::BatchNorm1d norm(1);
  const Ddp ddp(norm, world, {.local = {norm.bias}});
  const Tensor weight = norm.weight;
  const Tensor input = tensor({1, 2}, {2, 1});
  norm.weight = ones({1}, {.requires_grad = true});
  EXPECT_ERROR(norm.forward(input), "BatchNorm: 'weight'", "assigned after");
  {
    const NoGrad to_evaluate_other_weights;
    norm.forward(input);
  }
  norm.weight = weight * 2;
  norm.forward(input).sum().backward();
  EXPECT_TRUE(weight.grad().defined());
  norm.running_var = ones({1});
  EXPECT_ERROR(norm.forward(input), "'running_var'");
}

TEST_F(Reducer, ReplacingAMemberOfTheUsersOwnGivesOneWarning) {
  const Tensor own = model.register_parameter("own", ones({}, float64));
  const Ddp ddp(model, world, {.local = {own}});
  model.b = ones({1}, float64).requires_grad_();
  optim::Sgd sgd({own, model.a, model.b});
  testing::internal::CaptureStderr();
  for (int step = 0; step < 2; ++step) {
    (own * model.a * model.b).backward();
    sgd.step();
  }
  const std::string printed = testing::internal::GetCapturedStderr();
  EXPECT_EQ(printed.find("a parameter (shape [1])") != std::string::npos, size > 1);
  EXPECT_EQ(std::ranges::count(printed, '\n'), size > 1 ? 1 : 0);
}

TEST_F(Reducer, TrainingOnAfterTheWrapperHasGoneGivesOneWarning) {
  static_cast<void>(Ddp(model));
  testing::internal::CaptureStderr();
  for (int step = 0; step < 2; ++step) (a * b * x).backward();
  const std::string printed = testing::internal::GetCapturedStderr();
  EXPECT_EQ(printed.find("has been destroyed") != std::string::npos, size > 1);
  EXPECT_EQ(std::ranges::count(printed, '\n'), size > 1 ? 1 : 0);
}

TEST_F(Reducer, AnErrorThatADeviceReportsLateFailsItsStepAndNoOther) {
  const Device streamed = device(0);
  Weights other;
  for (nn::Module* module : {&model, &other}) module->to(streamed);
  const Ddp ddp(model, world, {.bucket_bytes = 1, .checksum_interval = 1});
  const Ddp other_ddp(other);
  for (int step = 0; step < 6; ++step) {
    const bool is_bad = step % 2 == 0;
    model.zero_grad();
    other.zero_grad();
    const Tensor loss = a * b * other.a * x_on(rank);
    if (is_bad && rank == last) look_up_a_bad_index(streamed);
    if (is_bad) {
      EXPECT_ERROR(loss.backward(), "index 9 is out of range");
    } else {
      loss.backward();
    }
    for (const Tensor& weight : {a, b, other.a}) {
      EXPECT_TRUE(is_bad ? near(weight.grad(), Tensor()) : near(weight.grad(), 9 * mean_x));
    }
  }
}

TEST_F(Reducer, ALateErrorInAShardFailsItsStepAndNoOther) {
  model.to(device(0));
  Ddp ddp(model);
  const auto step = [&](bool is_bad) {
    ddp.backward_in_shards({.shards = size}, [&](int shard) {
      const auto fail_on_last = [&, shard] {
        if (is_bad && shard == last) look_up_a_bad_index(device(0));
      };
      return ShardLoss{on_the_way_back(a * x_on(shard), fail_on_last), 1};
    });
  };
  EXPECT_ERROR(step(true), "index 9 is out of range");
  step(false);
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, AFailureOnOneRankThrowsOnAllAndTheNextStepWorks) {
  const Ddp ddp(model, world, one_each);
  const auto fail_on_last = [&] {
    if (rank == last) throw Error("out of luck");
  };
  for (int step = 1; step <= 2; ++step) {
    (b * (a * x)).backward();
    EXPECT_ERROR((b * on_the_way_back(a * x, fail_on_last)).backward(), "out of luck");
    EXPECT_TRUE(near(a.grad(), step * 3 * mean_x));
    EXPECT_TRUE(near(b.grad(), step * 3 * mean_x));
  }
}

TEST_F(Reducer, AFailureUnderNoSyncSpoilsTheSynchronisation) {
  Ddp ddp(model);
  if (const auto local = ddp.no_sync(); rank == last) {
    const Tensor loss = b * on_the_way_back(a * x, [] { throw Error("out of luck"); });
    EXPECT_ERROR(loss.backward(), "out of luck");
  }
  EXPECT_GROUP_ERROR((a * x).backward(), last_rank, "out of luck");
}

TEST_F(Reducer, RanksOutOfStepAreNamed) {
  if (size == 1) GTEST_SKIP();
  const Ddp ddp(model);
  optim::Sgd sgd(model.parameters(), {.lr = 1});
  if (rank == last) {
    (x * 2).backward();
    sgd.step();
  }
  EXPECT_GROUP_ERROR((a * x).backward(), "out of step", last_rank + " has taken 1");
}

TEST_F(Reducer, ASynchronisedGradientRefusesToBeDifferentiated) {
  const Ddp ddp(model);
  (a * a * x).backward({.create_graph = true});
  EXPECT_TRUE(near(a.grad(), 6 * mean_x));
  EXPECT_ERROR(grad({a.grad() * a}, {a}), "'a' cannot be differentiated");
  model.zero_grad();
}

}  // namespace
}  // namespace lockstep::test
