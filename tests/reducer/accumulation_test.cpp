#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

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

TEST_F(Reducer, LocalSumsMayChangePlaces) {
  Ddp ddp(model);
  {
    const auto local = ddp.no_sync();
    ((a + 10 * b) * x).backward();
  }
  const Tensor of_a = a.grad();
  a.set_grad(b.grad());
  b.set_grad(of_a);
  ((a + b) * x).backward();
  EXPECT_TRUE(near(a.grad(), 11 * mean_x));
  EXPECT_TRUE(near(b.grad(), 2 * mean_x));
}

TEST_F(Reducer, AHandleToAGradFollowsItsAccumulation) {
  Ddp ddp(model);
  Tensor handle;
  for (int pass = 1; pass <= 3; ++pass) {
    const auto local = ddp.no_sync(pass < 3);
    (a * x).backward();
    if (pass == 1) handle = a.grad();
    EXPECT_TRUE(near(handle, pass * (pass < 3 ? x_on(rank) : mean_x)));
  }
}

TEST_F(Reducer, SixteenBitGradientsAreSummedInFloat32) {
  const BucketHook sum = [](const GradientBucket& bucket, const Group& group) {
    group.all_reduce(bucket.flat);
  };
  const auto mean_of_passes = [&](Dtype dtype, double gradient, const std::vector<double>& counts,
                                  const BucketHook& hook, bool has_slot) {
    nn::Module module;
    const Tensor w = module.register_parameter("w", zeros({2}, {dtype, home}));
    w.requires_grad_(has_slot);
    Ddp ddp(module, world, {.bucket_hook = hook});
    w.requires_grad_();
    for (const double& count : counts) {
      const auto local = ddp.no_sync(&count != &counts.back());
      ddp.backward((w * full({2}, gradient, {dtype, home})).sum(), count);
    }
    EXPECT_EQ(w.grad().dtype(), dtype);
    return w.grad().to_vector<double>()[1];
  };
  for (const BucketHook& hook : {BucketHook(), sum}) {
    for (const bool has_slot : {true, false}) {
      for (const double gradient : {0x1p-24, 1.0, 60000.0}) {
        for (const std::vector<double>& counts : {std::vector{1.0}, {1, 1e5}, {4, 1, 1, 1, 1}}) {
          EXPECT_EQ(mean_of_passes(Dtype::float16, gradient, counts, hook, has_slot), gradient);
        }
      }
    }
    EXPECT_EQ(mean_of_passes(Dtype::bfloat16, 1, std::vector(512, 1.0), hook, true), 1);
  }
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

}  // namespace
}  // namespace lockstep::test
