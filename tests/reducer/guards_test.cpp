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
