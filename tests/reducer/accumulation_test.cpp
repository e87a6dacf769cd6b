#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

// ---- Accumulation and counts

TEST_F(Reducer, NoSyncKeepsGradientsLocal) {
  Ddp ddp(model);
  (a * x).backward();
  {
    const auto local = ddp.no_sync();
    (a * b * x).backward();
    EXPECT_EQ(ddp.last_step().exchanges, 0);
    EXPECT_TRUE(near(a.grad(), mean_x + 3 * x_on(rank)));
  }
  const auto inactive = ddp.no_sync(false);
  (a * x).backward();
  EXPECT_TRUE(near(a.grad(), 5 * mean_x));
  EXPECT_TRUE(near(b.grad(), 3 * mean_x));
}

TEST_F(Reducer, ALocalSumMayBeChanged) {
  Ddp ddp(model);
  {
    const auto local = ddp.no_sync();
    ((a + b) * x).backward();
  }
  a.grad().mul_(10);
  b.set_grad(b.grad() * 100);
  ((a + b) * x).backward();
  EXPECT_TRUE(near(a.grad(), 11 * mean_x));
  EXPECT_TRUE(near(b.grad(), 101 * mean_x));
}

TEST_F(Reducer, ChangingAGradientThatIsPartlySynchronisedIsAnError) {
  Ddp ddp(model);
  (a * x).backward();
  if (const auto local = ddp.no_sync(); rank == last) (a * x).backward();
  a.grad().mul_(0.5);
  EXPECT_GROUP_ERROR((a * x).backward(), last_rank, "'a'", "partly synchronised");
  model.zero_grad();
  (a * x).backward();
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, CountsWeighPassesAndRanks) {
  Ddp ddp(model);
  if (const auto local = ddp.no_sync(); rank == 0) ddp.backward(a * 1, 10);
  ddp.backward(a * 0, rank == last ? 100 : 0);
  EXPECT_TRUE(near(a.grad(), 10.0 / 110));

  ddp.backward(a * x, rank + 1);
  const double weighted = mean_of([](int on) { return (on + 1) * x_on(on); }) / ((size + 1) / 2.0);
  EXPECT_TRUE(near(a.grad(), 10.0 / 110 + weighted)) << "the first part is not rescaled";
}

TEST_F(Reducer, ARankWithNoDataIsIgnored) {
  Ddp ddp(model);
  for (const Tensor& ignored : {Tensor(), a * b * not_a_number}) {
    model.zero_grad();
    ddp.backward(rank == 0 ? a * x : ignored, rank == 0 ? 4 : 0);
    EXPECT_TRUE(near(a.grad(), 1));
    EXPECT_FALSE(b.grad().defined());
  }
  ddp.backward(a * b, 0);
  EXPECT_TRUE(near(a.grad(), 1)) << "a total of 0 adds nothing";
  EXPECT_FALSE(b.grad().defined());
}

TEST_F(Reducer, ALossThatReachesNoParameterStillCounts) {
  Ddp ddp(model);
  ddp.backward(rank == 0 ? a * x : x.detach(), 5);
  EXPECT_TRUE(near(a.grad(), 1.0 / size));
}

TEST_F(Reducer, ZeroGradForgetsTheCountsOfLocalPasses) {
  Ddp ddp(model);
  {
    const auto local = ddp.no_sync();
    ddp.backward(a * x, 1000);
  }
  model.zero_grad();
  ddp.backward(a * x, 2);
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, ClearingOnlySomeOfTheCountedSumsIsAnError) {
  Ddp ddp(model);
  {
    const auto local = ddp.no_sync();
    ddp.backward(rank == 0 ? a * b * x : a * x, 1000);
  }
  a.set_grad({});
  EXPECT_GROUP_ERROR(ddp.backward(a * b * x, 2), "only some gradients were cleared");
}

TEST_F(Reducer, ABadCountStillTakesPartInTheModelsCollectives) {
  Ddp ddp(model);
  EXPECT_ERROR(ddp.backward(all_reduce(a * x, world), rank == last ? -1 : 1), "not -1");
  ddp.backward(a * x, 1);
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, ParametersOnSeveralDevicesAreRefused) {
  model.register_parameter("apart", zeros({}, {.device = "cpu:3"}));
  EXPECT_ERROR(Ddp{model}, "'a' is on ", "'apart' on cpu:3");
}

TEST_F(Reducer, BadCountsThrowOnEveryRank) {
  Ddp ddp(model);
  EXPECT_ERROR(ddp.backward(a * x, rank == last ? -1 : 1), "count must be at least 0, not -1");
  EXPECT_ERROR(ddp.backward(a * x, rank == last ? not_a_number : 1), "not nan");
  EXPECT_ERROR(ddp.backward(rank == last ? Tensor() : a * x, 2), "the loss is undefined");
  if (const auto local = ddp.no_sync(); rank == last) (a * x).backward();
  EXPECT_GROUP_ERROR(ddp.backward(a * x, 2), "some with none");
  EXPECT_FALSE(a.grad().defined());
}

// ---- Buffers and local tensors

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

}  // namespace
}  // namespace lockstep::test
