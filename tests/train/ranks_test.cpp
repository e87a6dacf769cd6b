#include <cmath>

#include <lockstep/comm/core/segments.h>
#include <lockstep/lockstep.h>
#include <lockstep/train/logging/run_log.h>

#include "counting.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

TEST(Train, ThePartsOfABatchJoinToTheWhole) {
  const Group world = Group::world();
  const auto data = std::make_shared<Counting>(9);
  Loader shared(data, {.batch_size = 4});
  Loader alone(data, {.batch_size = 4}, "cpu", world.split(world.rank()));
  for (int step = 0; step < 6; ++step) {
    EXPECT_EQ(world.all_gather(shared.load(step).inputs).to_vector<int>(),
              alone.load(step).inputs.to_vector<int>());
  }
}

TEST(Train, TheRanksMustHaveAsManySamples) {
  const Group world = Group::world();
  const auto data = std::make_shared<Counting>(5 + world.rank());
  if (world.size() == 1) {
    EXPECT_EQ(Loader(data, {}).steps_per_epoch(), 5);
  } else {
    EXPECT_ERROR(Loader(data, {}), "5 samples on rank 0", "6 on rank 1");
  }
}

TEST(Train, LossesAreWeightedByCountAndReducedInGroups) {
  const Group world = Group::world();
  detail::LossLog log(world);
  for (int step = 0; step < 30; ++step) {
    log.add(step + world.rank(), world.rank() + 1);
    log.end_step();
  }
  EXPECT_EQ(log.losses().size(), 21);
  log.reduce();
  ASSERT_EQ(log.losses().size(), 30);
  const double mean_rank = 2 * (world.size() - 1) / 3.0;
  for (int step = 0; step < 30; ++step) EXPECT_DOUBLE_EQ(log.losses()[step], step + mean_rank);
  EXPECT_DOUBLE_EQ(log.recent_loss(), 25 + mean_rank);
}

TEST(Train, EvaluationWeighsSamplesAlikeAndRestoresTheMode) {
  nn::Linear model(2, 2);
  Loader loader(std::make_shared<Counting>(3), {.batch_size = 2});
  const auto identity = [&](const Tensor& inputs) {
    EXPECT_FALSE(model.is_training());
    EXPECT_FALSE(model.forward(inputs).requires_grad());
    return inputs;
  };
  const Evaluation result = evaluate(model, identity, loader);
  EXPECT_TRUE(model.is_training());
  EXPECT_EQ(result.count, 3);
  EXPECT_EQ(result.correct, 2);
  EXPECT_NEAR(result.loss(), std::log((1 + std::exp(1)) * 2 * (1 + std::exp(-1))) / 3, 1e-6);
}

TEST(Train, EvaluationGivesEachSubmoduleItsOwnModeBack) {
  nn::Sequential model;
  auto& frozen = model.append<nn::BatchNorm1d>(2);
  const auto& dropout = model.append<nn::Dropout>();
  frozen.eval();
  Loader loader(std::make_shared<Counting>(3), {.batch_size = 2});
  evaluate(model, [&](const Tensor& inputs) { return model.forward(inputs); }, loader);
  EXPECT_TRUE(model.is_training() && dropout.is_training());
  EXPECT_FALSE(frozen.is_training());
}

TEST(Train, EvaluationLeavesOutPadding) {
  const Tensor logits = tensor({1, 0}, {1, 1, 2}).expand({3, 2, 2}).contiguous();
  const Tensor targets = tensor({0, -100, -100, -100, 1, 0}, {3, 2}, {Dtype::int64});
  nn::Module model;
  Loader loader(make_dataset(logits, targets), {.batch_size = 2});
  const Evaluation result = evaluate(model, std::identity(), loader);
  EXPECT_EQ(result.count, 3);
  EXPECT_EQ(result.correct, 2);
  EXPECT_NEAR(result.loss(), std::log1p(std::exp(-1)) + 1.0 / 3, 1e-6);
}

TEST(Train, TheRanksMustDrawTheSameBatches) {
  if (Group::world().size() == 1) GTEST_SKIP();
  const auto data = std::make_shared<Counting>(5);
  const bool is_odd = Group::world().rank() == 1;
  EXPECT_ERROR(Loader(data, {.batch_size = is_odd ? 3 : 2}), "batch_size 2", "1 has batch_size 3");
  EXPECT_ERROR(Loader(data, {.shuffle = !is_odd}), "rank 1 has no shuffling");
  EXPECT_ERROR(Loader(data, {.seed = is_odd ? 7U : 0U}), "seed 0", "seed 7");
}

TEST(Train, AFailureOfRankZeroReachesEveryRank) {
  const Group world = Group::world();
  bool ran = false;
  detail::on_rank_zero(world, [&] { ran = true; });
  EXPECT_EQ(ran, world.rank() == 0);
  EXPECT_ERROR(detail::on_rank_zero(world, [] { throw std::runtime_error("no room"); }), "no room");
}

}  // namespace
}  // namespace lockstep::train
