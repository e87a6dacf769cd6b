#include <algorithm>
#include <cmath>
#include <map>

#include <lockstep/array/core/philox.h>
#include <lockstep/array/threads.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/nn/init.h>

#include "ops/close.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

constexpr std::int64_t samples = 200001;

double mean(const Tensor& values) { return values.to(Dtype::float64).mean().item<double>(); }

// From the file kat_vectors of Random123, by the authors of Philox.
TEST(Random, PhiloxGivesItsKnownAnswers) {
  using detail::philox;
  using detail::RandomBits;
  EXPECT_EQ(philox(0, 0, 0), (RandomBits{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox(UINT64_MAX, UINT64_MAX, UINT64_MAX),
            (RandomBits{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e),
            (RandomBits{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Random, DistributionsHaveTheirMoments) {
  for (const Dtype dtype : {Dtype::float32, Dtype::float64}) {
    const Tensor uniform = rand({samples}, Generator(1), {dtype});
    EXPECT_NEAR(mean(uniform), 0.5, 0.003);
    EXPECT_NEAR(mean(uniform.pow(2)), 1.0 / 3, 0.003);
    const Tensor normal = randn({samples}, Generator(1), {dtype});
    EXPECT_NEAR(mean(normal), 0, 0.01);
    EXPECT_NEAR(mean(normal.pow(2)), 1, 0.015);
    EXPECT_NEAR(mean(normal.pow(4)), 3, 0.1);
    EXPECT_NEAR(mean(normal.slice(0, 1, samples) * normal.slice(0, 0, -1)), 0, 0.01);
  }
}

TEST(Random, UniformLeavesOutItsUpperEnd) {
  for (const Dtype dtype : {Dtype::float16, Dtype::bfloat16, Dtype::float32}) {
    const Tensor uniform = rand({samples}, Generator(1), {dtype});
    EXPECT_GE(uniform.min().item<double>(), 0);
    EXPECT_LT(uniform.max().item<double>(), 1);
  }
  EXPECT_LT(nn::init::uniform_(zeros({1000}), 1e6, 1e6 + 1).max().item<double>(), 1e6 + 1);
}

TEST(Random, IntegersAndPermutationsAreEven) {
  const Generator generator(1);
  const Tensor integers = randint(-2, 3, {samples}, generator);
  for (int value = -2; value < 3; ++value) EXPECT_NEAR(mean(integers == value), 0.2, 0.004);
  EXPECT_NEAR(mean(randint(INT64_MIN, INT64_MAX, {samples}, generator) < 0), 0.5, 0.005);
  EXPECT_ERROR(randint(3, 3, {1}), "randint:", "from 3 up to 3");

  std::map<std::vector<int>, int> seen;
  for (int draw = 0; draw < 6000; ++draw) ++seen[randperm(3, generator).to_vector<int>()];
  EXPECT_EQ(seen.size(), 6);
  for (const auto& [order, count] : seen) {
    EXPECT_TRUE(std::ranges::is_permutation(order, std::vector{0, 1, 2}));
    EXPECT_NEAR(count, 1000, 120);
  }
}

TEST(Random, DependsOnSeedStreamAndEarlierDraws) {
  const Generator generator(5);
  const Tensor first = randn({samples}, generator);
  for (const Generator& other : {generator, Generator(6), Generator(5, 1)}) {
    EXPECT_NEAR(mean(first * randn({samples}, other)), 0, 0.01);
  }
  generator.manual_seed(5);
  EXPECT_TRUE(are_close(randn({samples}, generator), first));
  manual_seed(5);
  EXPECT_TRUE(are_close(randn({samples}), first));
}

TEST(Random, IgnoresTheNumberOfThreads) {
  const int before = num_threads();
  const auto draw_on = [](int threads) {
    set_num_threads(threads);
    const Generator generator(1);
    return Tensors{randn({samples}, generator), randint(0, 9, {samples}, generator)};
  };
  EXPECT_TRUE(are_close(draw_on(1), draw_on(3)));
  set_num_threads(before);
}

}  // namespace
}  // namespace lockstep::test
