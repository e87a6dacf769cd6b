#include <cmath>
#include <optional>
#include <random>
#include <vector>

#include <lockstep/interop/gradient_reducer.h>

#include "reducer/fixtures.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

class InteropReducer : public OnEveryRank {
 public:
  static Array filled(double value) { return Array::full({4}, value, Dtype::float64); }
  static double first(const Array& array) { return array.to_vector<double>()[0]; }

  /// A gradient of rank + 1 for each of `used`.
  std::vector<Array> step(const std::vector<std::size_t>& used) {
    reducer.begin();
    for (const std::size_t index : used) reducer.add(index, filled(rank + 1));
    return reducer.finish();
  }

  std::vector<GradientReducer::Named> parameters{
      {"a", filled(rank)}, {"b", filled(rank)}, {"c", filled(rank)}, {"d", filled(rank)}};
  GradientReducer reducer{parameters, world, {.bucket_bytes = 1}};
  const double mean = (size + 1) / 2.0;
};

TEST_F(InteropReducer, LocalPassesJoinTheNextStepWithTheirCounts) {
  reducer.begin_local(3);
  reducer.add(0, filled(rank));
  EXPECT_ERROR(reducer.finish(), "it ends with finish_local()");
  reducer.finish_local();
  reducer.begin_local(1);
  reducer.add(0, filled(rank + 4));
  reducer.add(1, filled(8));
  reducer.finish_local();
  EXPECT_EQ(reducer.last_step().exchanges, 0U);
  EXPECT_NEAR(first(reducer.local_gradient(0)), rank + 1, 1e-12);
  EXPECT_NEAR(first(reducer.local_gradient(1)), 2, 1e-12);
  EXPECT_FALSE(reducer.local_gradient(2).defined());

  reducer.set_local_gradient(1, filled(6));
  reducer.begin(4);
  reducer.add(2, filled(10));
  const std::vector<Array> means = reducer.finish();
  EXPECT_NEAR(first(means[0]), mean / 2, 1e-12);
  EXPECT_NEAR(first(means[1]), 3, 1e-12);
  EXPECT_NEAR(first(means[2]), 5, 1e-12);
  EXPECT_FALSE(reducer.local_gradient(0).defined());
}

TEST_F(InteropReducer, AFailedLocalPassFailsTheStepUnlessItsGradientsAreDropped) {
  for (const bool drops : {false, true}) {
    reducer.begin_local();
    reducer.add(0, filled(100));
    if (rank == last) reducer.fail("no data");
    reducer.finish_local();
    if (drops) {
      reducer.set_local_gradient(0, {});
      EXPECT_EQ(first(step({0})[0]), mean);
    } else {
      EXPECT_ERROR(step({0}), "no data");
    }
  }
}

using Sums = std::vector<std::optional<double>>;

/// Draws one rank's step, adds it to `sums`, and begins it on `own` if that is there. Returns its
/// count.
double draw_step(std::mt19937& random, Sums& sums, GradientReducer* own) {
  const double count = random() % 4;
  if (own != nullptr) own->begin(count);
  if (const auto hint = random() % 8; hint < 4 && own != nullptr) own->expect(hint);
  for (auto left = random() % 6; left > 0; --left) {
    const std::size_t index = random() % 4;
    const double value = count > 0 ? random() % 100 : NAN;
    if (own != nullptr) own->add(index, InteropReducer::filled(value));
    if (count > 0) sums[index] = sums[index].value_or(0) + count * value;
  }
  return count;
}

TEST_F(InteropReducer, AnyUseInAnyOrderGivesTheMeanOfOneProcess) {
  EXPECT_EQ(first(parameters[3].values), 0);
  std::mt19937 random(7);  // Every rank draws the whole job's work.
  for (int round = 0; round < 60; ++round) {
    Sums sums(4);
    double total = 0;
    for (int other = 0; other < size; ++other) {
      total += draw_step(random, sums, other == rank ? &reducer : nullptr);
    }
    const std::vector<Array> means = reducer.finish();
    for (std::size_t index = 0; index < 4; ++index) {
      ASSERT_EQ(means[index].defined(), sums[index].has_value()) << "round " << round;
      if (sums[index]) {
        ASSERT_NEAR(first(means[index]), *sums[index] / total, 1e-10) << "round " << round;
      }
    }
  }
}

TEST_F(InteropReducer, LearnsToOverlapAndDropsWhatStaysUnused) {
  for (int round = 0; round < 2; ++round) step({2, 2, 0, 1});
  EXPECT_EQ(reducer.last_step().buckets, 3);
  EXPECT_EQ(reducer.last_step().sent_during_backward, 2);
  EXPECT_EQ(reducer.last_step().collectives, 3);
  for (int round = 0; round < 40; ++round) step({0, 1});
  EXPECT_EQ(reducer.last_step().buckets, 2);
  EXPECT_NEAR(first(step({2})[2]), mean, 1e-12);
}

TEST_F(InteropReducer, AMistakeOnOneRankFailsTheStepOnAll) {
  const std::vector<std::pair<std::function<void()>, std::string>> mistakes{
      {[&] { reducer.add(4, filled(1)); }, "no parameter 4 among 4"},
      {[&] { reducer.expect(9); }, "no parameter 9"},
      {[&] { reducer.add(1, {}); }, "'b' is float64 [4] on cpu, but its gradient is undefined"},
      {[&] { reducer.add(1, Array::zeros({4})); }, "its gradient is float32 [4]"},
      {[&] { reducer.add(1, filled(1).reshape({1, 4})); }, "its gradient is float64 [1, 4]"},
      {[&] { reducer.begin(); }, "has not been finished"}};
  for (const auto& mistake : mistakes) {
    reducer.begin();
    reducer.add(0, filled(100));
    if (rank == last) {
      EXPECT_ERROR(mistake.first(), mistake.second);
    }
    EXPECT_TRUE(throws<GroupError>([&] { reducer.finish(); }, {last_rank, mistake.second}));
    EXPECT_NEAR(first(step({0, 1})[0]), mean, 1e-12);
  }

  if (rank == last) {
    EXPECT_ERROR(reducer.begin(-1), "not -1");
  } else {
    reducer.begin(1);
  }
  EXPECT_TRUE(throws<GroupError>([&] { reducer.finish(); }, {last_rank, "not -1"}));
  EXPECT_ERROR(reducer.add(0, filled(1)), "add: no step has begun");
  EXPECT_ERROR(reducer.finish(), "finish: no step has begun");
}

TEST_F(InteropReducer, AveragesABufferThatWasWrittenThroughItsPointer) {
  double statistic = rank;
  GradientReducer own({}, world, {}, {{"s", Array::wrap(&statistic, {}, Dtype::float64)}});
  for (int round = 0; round < 3; ++round) {
    own.begin();
    if (rank == last) statistic += size;
    own.finish();
    EXPECT_NEAR(statistic, round + 1, 1e-12);
  }
}

TEST_F(InteropReducer, RanksThatDifferAreTold) {
  EXPECT_ERROR(GradientReducer({{"w", rank == last ? Array() : filled(0)}}), last_rank, "'w'");
  if (size == 1) return;
  EXPECT_ERROR(GradientReducer({{"w", Array::zeros({rank + 1})}}), "'w' (float32 [2])");

  GradientReducer checked(parameters, world, {.checksum_interval = 1});
  parameters[2].values.data<double>()[1] = rank;
  checked.begin();
  EXPECT_TRUE(throws<GroupError>([&] { checked.finish(); }, {"replicas differ", "'c'"}));
}

TEST_F(InteropReducer, LeavingInTheMiddleOfAStepReleasesTheOthers) {
  std::optional<GradientReducer> own(std::in_place, parameters, world,
                                     GradientReducerOptions{.bucket_bytes = 1});
  const auto add_all = [&] {
    own->begin();
    for (std::size_t index = 0; index < 4; ++index) own->add(index, filled(1));
  };
  add_all();
  own->finish();
  world.barrier();
  add_all();
  if (rank == last) return;
  EXPECT_TRUE(throws<GroupError>([&] { own->finish(); }, {last_rank, "middle of a step"}));
}

TEST_F(InteropReducer, BuffersChooseHowRanksAgreeAndSixteenBitSumsDoNotOverflow) {
  const Array peak = Array::zeros({}, Dtype::int64);
  const std::vector<GradientReducer::Named> narrow{{"w", Array::zeros({2}, Dtype::float16)}};
  EXPECT_ERROR(GradientReducer(narrow, world, {.buffer_sync = {{"peek", nn::BufferSync::max}}}),
               "'peek'", "not a buffer");
  GradientReducer own(narrow, world, {.buffer_sync = {{"peak", nn::BufferSync::max}}},
                      {{"peak", peak}});
  own.begin();
  *peak.data<std::int64_t>() = rank;
  for (const double part : {60000, 60000, -60000})
    own.add(0, Array::full({2}, part, Dtype::float16));
  EXPECT_TRUE(same(own.finish()[0], Array::full({2}, 60000, Dtype::float16)));
  EXPECT_EQ(peak.item<int>(), last);
}

}  // namespace
}  // namespace lockstep::test
