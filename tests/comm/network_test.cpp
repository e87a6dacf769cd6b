// What is particular to reductions between nodes.
#include <cmath>
#include <limits>
#include <numeric>

#include <lockstep/autograd/ops.h>
#include <lockstep/comm/core/segments.h>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

class BetweenNodes : public Conformance {
 public:
  static constexpr std::array wire_dtypes{Dtype::bfloat16, Dtype::float16};

  /// With 3 nodes or more, its sums take several levels.
  static Group make_deep_group(std::size_t bytes = chunk_bytes) {
    auto deep = options();
    deep.fan_in = 2;
    deep.chunk_bytes = bytes;
    return make_group(deep);
  }

  /// Positive, with sums that round.
  static double rough(int owner, std::int64_t i) {
    return static_cast<float>(1.5 + std::sin(static_cast<double>((i * 7) + owner)));
  }
  Array rough_values(std::int64_t length, double scale = 1) const {
    return tabulate({length}, Dtype::float32, [&](auto i) { return scale * rough(rank, i); });
  }
  double rough_sum(std::int64_t i) const {
    double sum = 0;
    for (int owner = 0; owner < size; ++owner) sum += rough(owner, i);
    return sum;
  }

  static void sum_compressed(const Group& ranks, const Array& array, Dtype narrow) {
    const detail::Segment segment{.array = array, .travels_as = narrow};
    detail::all_reduce_segments(ranks, {&segment, 1});
  }
  bool is_same_everywhere(const Array& array) const {
    return same(group.all_gather(array.unsqueeze(0)), array.expand({size, array.numel()}));
  }
};

TEST_P(BetweenNodes, TheBitsOfASumDependOnNeitherItsPlaceNorTheCall) {
  constexpr std::int64_t length = 700;
  const Group deep = make_deep_group();
  const Array whole = rough_values(length);
  deep.all_reduce(whole);
  const std::vector<double> sums = whole.to_vector<double>();
  for (std::int64_t i = 0; i < length; ++i) EXPECT_NEAR(sums[i], rough_sum(i), 1e-5);
  if (GetParam().device_of(0).kind() == Device::Kind::cuda) return;  // NCCL promises no order.

  const Group in_long_pieces = make_deep_group(4096);
  const Array in_slices = in_long_pieces.allocate_shared({length}, Dtype::float32, home);
  in_slices.copy_(rough_values(length));
  for (std::int64_t begin = 0, step = 1; begin < length; begin += step, step *= 3) {
    in_long_pieces.all_reduce(in_slices.slice(0, begin, begin + step));
  }
  EXPECT_TRUE(same(in_slices, whole));

  for (const Array& array :
       {empty({length}), deep.allocate_shared({length}, whole.dtype(), home)}) {
    array.copy_(rough_values(length));
    EXPECT_TRUE(same(deep.all_gather(deep.reduce_scatter(array)), whole));
    deep.reduce(array, last);
    EXPECT_TRUE(same(array, rank == last ? whole : rough_values(length)));
  }
}

TEST_P(BetweenNodes, NoLevelRoundsASumOfSixteenBitFloats) {
  const Group deep = make_deep_group();
  const Array ones = full({4L * size}, rank == 0 ? 256 : 1, Dtype::bfloat16);
  EXPECT_TRUE(same(deep.reduce_scatter(ones), full({4}, 255 + size, Dtype::bfloat16)));
  deep.all_reduce(ones);
  EXPECT_TRUE(same(ones, full({4L * size}, 255 + size, Dtype::bfloat16)));
}

TEST_P(BetweenNodes, CompressedValuesAreRoundedOnlyOnTheNetworkAndAtAnyMagnitude) {
  constexpr std::int64_t length = 1300;
  for (const auto& [ranks, levels] : {std::pair(group, 1), std::pair(make_deep_group(), 3)}) {
    for (const Dtype narrow : wire_dtypes) {
      const double rounding = narrow == Dtype::float16 ? 0x1p-11 : 0x1p-8;
      for (const double scale : {0x1p-110, 1.0, 0x1p120}) {
        const Array array = rough_values(length, scale);
        sum_compressed(ranks, array, narrow);
        EXPECT_TRUE(is_same_everywhere(array));
        const std::vector<double> sums = array.to_vector<double>();
        double worst = 0;
        for (std::int64_t i = 0; i < length; ++i) {
          worst = std::max(worst, std::abs((sums[i] / scale / rough_sum(i)) - 1));
        }
        EXPECT_TRUE(std::isfinite(std::reduce(sums.begin(), sums.end())));
        EXPECT_LE(worst, (levels + 1) * rounding);
        EXPECT_EQ(worst > rounding / 4, detail::node_count(ranks) > 1) << worst;
      }
    }
  }
}

TEST_P(BetweenNodes, CompressionPreservesFinitenessAndNan) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr float largest = std::numeric_limits<float>::max();
  for (const Dtype narrow : wire_dtypes) {
    for (int source = 0; source < size; ++source) {
      // Each half is a block.
      std::vector<float> values(512, 1);
      values[300] = rank == source ? -largest : 0;
      if (rank == source) std::ranges::copy(std::array{NAN, infinity, -infinity}, values.begin());
      const Array array = Array::from_vector(values, {512}).to(home);
      sum_compressed(group, array, narrow);
      values = array.to_vector<float>();
      EXPECT_TRUE(std::isnan(values[0]));
      EXPECT_EQ(values[1], infinity);
      EXPECT_EQ(values[2], -infinity);
      EXPECT_EQ(values[3], size);
      EXPECT_NEAR(values[300] / largest, -1, 0x1p-7);
    }
  }
}

TEST_P(BetweenNodes, AMeasuredLinkAndMpisOwnSumsGiveTheRightValues) {
  constexpr std::int64_t length = 400'003;
  const Array steps =
      tabulate({length}, Dtype::float32, [](auto i) { return static_cast<double>(i % 251); });
  const auto times = [&](double factor) { return Array(Tensor(steps) * factor).to(home); };
  const auto equals = [](const Array& a, const Array& b) { return equal(Tensor(a), Tensor(b)); };
  for (const bool uses_mpi : {false, true}) {
    auto chosen = options();
    chosen.chunk_bytes = 1 << 20;
    chosen.uses_mpi_collectives = uses_mpi;
    const Group ranks = make_group(chosen);
    for (const Array& array :
         {empty({length}), ranks.allocate_shared({length}, Dtype::float32, home)}) {
      array.copy_(times(2 * size * rank));
      ranks.all_reduce(array, ReduceOp::mean);
      EXPECT_TRUE(equals(array, times(size * last)));
      array.copy_(times(rank + 1));
      ranks.broadcast(array, last);
      EXPECT_TRUE(equals(array, times(size)));
    }
  }
}

RUN_IN_EVERY_LAYOUT(BetweenNodes);
RUN_ON_DEVICES(BetweenNodes);

}  // namespace
}  // namespace lockstep::test
