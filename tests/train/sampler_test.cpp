#include <algorithm>
#include <numeric>

#include <lockstep/array/backend/draw.h>
#include <lockstep/train/core/permutation.h>
#include <lockstep/train/sampler.h>

#include "support/expect.h"

namespace lockstep::train {
namespace {

using Indices = std::vector<std::int64_t>;

Indices part_of(Sampler& sampler, std::int64_t step, int rank, int ranks) {
  const auto part = sampler.part(step, rank, ranks);
  return {part.begin(), part.end()};
}

Indices epoch_order(Sampler sampler, std::int64_t epoch, int ranks) {
  Indices order;
  for (std::int64_t batch = 0; batch < sampler.steps_per_epoch(); ++batch) {
    for (int rank = 0; rank < ranks; ++rank) {
      const auto part = sampler.part(epoch * sampler.steps_per_epoch() + batch, rank, ranks);
      order.insert(order.end(), part.begin(), part.end());
    }
  }
  return order;
}

TEST(Sampler, GivesEachRankAContiguousPart) {
  Sampler sampler(7, {.batch_size = 5, .shuffle = false});
  EXPECT_EQ(sampler.steps_per_epoch(), 2);
  const std::vector<std::vector<Indices>> expected{
      {{0, 1}, {2, 3}, {4}}, {{5}, {6}, {}}, {{0, 1}, {2, 3}, {4}}};
  for (int step = 0; step < 3; ++step) {
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_EQ(part_of(sampler, step, rank, 3), expected[step][rank]);
    }
  }
}

TEST(Sampler, AnEpochHoldsEverySampleOnceInOneOrderHoweverItIsDivided) {
  for (const std::int64_t samples : {1, 2, 7, 64}) {
    const Indices order = epoch_order(Sampler(samples, {}), 3, 1);
    Indices all(samples);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_TRUE(std::ranges::is_permutation(order, all));
    for (const std::int64_t batch_size : {1, 3, 64, 100}) {
      for (const int ranks : {1, 2, 3, 8}) {
        EXPECT_EQ(epoch_order(Sampler(samples, {.batch_size = batch_size}), 3, ranks), order);
      }
    }
  }
}

TEST(Sampler, TheOrderDependsOnSeedAndEpochAlone) {
  const Sampler fresh(50, {.seed = 1});
  const Indices order = epoch_order(fresh, 1, 1);
  EXPECT_NE(epoch_order(fresh, 2, 1), order);
  EXPECT_NE(epoch_order(Sampler(50, {.seed = 2}), 1, 1), order);
  EXPECT_NE(epoch_order(Sampler(50, {.seed = 2}), 0, 1), order);

  Sampler used = fresh;
  used.part(500, 0, 1);
  manual_seed(99);
  EXPECT_EQ(epoch_order(used, 1, 1), order);
}

TEST(Sampler, SmallEpochsAreShuffledWhole) {
  const Generator third_epoch(7, ~std::uint64_t{2});
  EXPECT_EQ(epoch_order(Sampler(100, {.seed = 7}), 2, 1),
            detail::random_permutation(100, third_epoch).to_vector<std::int64_t>());
}

TEST(Sampler, AComputedPermutationHoldsEveryNumberOnce) {
  for (const std::int64_t count : {1, 2, 3, 4, 5, 255, 256, 257, 5000}) {
    Indices all(count);
    std::iota(all.begin(), all.end(), 0);
    Indices order(count);
    std::ranges::transform(all, order.begin(), detail::ComputedPermutation(count, {1, 2}));
    std::ranges::sort(order);
    EXPECT_EQ(order, all);
  }
}

TEST(Sampler, ShufflesATrillionSamples) {
  constexpr std::int64_t samples = 1'000'000'000'000;
  Sampler sampler(samples, {.batch_size = 1000});
  const Indices batch = part_of(sampler, 5, 0, 1);
  std::vector<int> in_tenth(10);
  for (const std::int64_t index : batch) ++in_tenth.at(index / (samples / 10));
  for (const int count : in_tenth) EXPECT_NEAR(count, 100, 40);

  EXPECT_EQ(part_of(sampler, 5, 1, 2), Indices(batch.begin() + 500, batch.end()));
  EXPECT_NE(part_of(sampler, 5 + sampler.steps_per_epoch(), 0, 1), batch);
  Sampler reseeded(samples, {.batch_size = 1000, .seed = 1});
  EXPECT_NE(part_of(reseeded, 5, 0, 1), batch);
  Sampler in_order(samples, {.batch_size = 2, .shuffle = false});
  EXPECT_EQ(part_of(in_order, samples / 2 - 1, 0, 1), (Indices{samples - 2, samples - 1}));
}

TEST(Sampler, RefusesWhatCannotBeSampled) {
  EXPECT_ERROR(Sampler(0, {}), "0 samples");
  EXPECT_ERROR(Sampler(5, {.batch_size = 0}), "batches of 0");
  EXPECT_ERROR(Sampler(5, {}).part(0, 2, 2), "rank 2 of 2");
  EXPECT_ERROR(Sampler(5, {}).part(-1, 0, 2), "step -1");
}

}  // namespace
}  // namespace lockstep::train
