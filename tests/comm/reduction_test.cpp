#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include <lockstep/comm/core/segments.h>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

using detail::Segment;

class Reductions : public Conformance {
 public:
  Array reduced(const Shape& shape, Dtype dtype = Dtype::float32,
                ReduceOp op = ReduceOp::sum) const {
    return tabulate(shape, dtype, [&](std::int64_t i) {
      std::vector<double> values(size);
      for (int r = 0; r < size; ++r) values[r] = sample(r, i, dtype);
      if (op == ReduceOp::min) return std::ranges::min(values);
      if (op == ReduceOp::max || dtype == Dtype::boolean) return std::ranges::max(values);
      return std::reduce(values.begin(), values.end()) / (op == ReduceOp::mean ? size : 1);
    });
  }

  Array shared_copy(const Array& array) const {
    Array shared = group.allocate_shared(array.shape(), array.dtype(), home);
    shared.copy_(array);
    return shared;
  }
};

// A silent fallback to MPI would pass every other test.
TEST_P(Reductions, TheLayoutIsTheOneAskedFor) {
  std::set<int> machines;
  for (int r = 0; r < size; ++r) machines.insert(GetParam().machine_of(r));
  EXPECT_EQ(detail::node_count(group), GetParam().share_memory ? std::ssize(machines) : size);

  const Array shared = group.allocate_shared({10});
  const Array alias = Array::wrap(shared.data<float>() + 3, {7}, Dtype::float32);
  EXPECT_EQ(is_shared_in(group, alias), GetParam().share_memory && group.local_size() > 1);
  EXPECT_FALSE(is_shared_in(group, Array::zeros({10})));
}

TEST_P(Reductions, EveryOpOnEveryDtype) {
  for (const Dtype dtype : all_dtypes) {
    const Array shared = group.allocate_shared({3, 47}, dtype, home);
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::mean, ReduceOp::min, ReduceOp::max}) {
      if (op == ReduceOp::mean && !is_floating(dtype)) continue;
      for (const Array& array : {shared, empty({3, 47}, dtype)}) {
        array.copy_(samples(rank, {3, 47}, dtype));
        group.all_reduce(array, op);
        EXPECT_TRUE(same(array, reduced({3, 47}, dtype, op))) << "op " << static_cast<int>(op);
      }
    }
  }
}

TEST_P(Reductions, EveryLengthUpToSeveralChunks) {
  const std::int64_t longest = (3 * chunk_bytes / 4) + 1;
  const Array shared = group.allocate_shared({longest + 6}, Dtype::float32, home);
  for (std::int64_t length = 0; length <= longest; ++length) {
    shared.fill_(rank + 100);
    for (const Array& array : {shared.slice(0, 3, 3 + length), empty({length})}) {
      array.copy_(samples(rank, {length}));
      group.all_reduce(array);
      EXPECT_TRUE(same(array, reduced({length})));
    }
    EXPECT_EQ(shared.select(0, 2).item<int>(), rank + 100);
    EXPECT_EQ(shared.select(0, 3 + length).item<int>(), rank + 100);
  }
}

TEST_P(Reductions, AroundAChunkOfTheDefaultSize) {
  auto large_chunks = options();
  large_chunks.chunk_bytes = detail::GroupOptions().chunk_bytes;
  const Group large = make_group(large_chunks);
  const auto chunk = static_cast<std::int64_t>(large_chunks.chunk_bytes / 8);
  const Array own = samples(rank, {chunk + 1}, Dtype::int64);
  const Array expected = reduced({chunk + 1}, Dtype::int64);
  const Array shared = large.allocate_shared({chunk + 1}, Dtype::int64, home);
  for (const std::int64_t length : {chunk - 1, chunk, chunk + 1}) {
    shared.copy_(own);
    for (const Array& array : {shared.slice(0, 0, length), own.slice(0, 0, length).clone()}) {
      large.all_reduce(array);
      EXPECT_TRUE(same(array, expected.slice(0, 0, length)));
    }
  }
}

TEST_P(Reductions, RanksMayHoldTheirArraysInDifferentPlaces) {
  const Array shared = group.allocate_shared({40 + size}, Dtype::float32, home);
  const Array shifted = shared.slice(0, rank, rank + 40);
  for (const Array& array : {shifted, rank == last ? empty({40}) : shared.slice(0, 0, 40)}) {
    array.copy_(samples(rank, {40}));
    group.all_reduce(array);
    EXPECT_TRUE(same(array, reduced({40})));
  }
}

TEST_P(Reductions, StridedArraysAndScalars) {
  const Array whole = full({14, 5}, 99);
  const Array view = whole.slice(0, 0, 14, 2).transpose(0, 1);
  view.copy_(samples(rank, {5, 7}));
  group.all_reduce(view);
  EXPECT_TRUE(same(view, reduced({5, 7})));
  EXPECT_TRUE(same(whole.slice(0, 1, 14, 2), full({7, 5}, 99)));

  const Array scalar = samples(rank, {});
  group.all_reduce(scalar);
  EXPECT_TRUE(same(scalar, reduced({})));
}

TEST_P(Reductions, RoundedSumsHaveTheSameBitsOnEveryRank) {
  const Array array = tabulate({1, 99}, Dtype::float32, [&](std::int64_t i) {
    return std::sin(static_cast<double>(i + rank)) * std::pow(10.0, (i + rank) % 7);
  });
  group.all_reduce(array, ReduceOp::mean);
  EXPECT_TRUE(same(group.all_gather(array), array.expand({size, 99})));
}

TEST_P(Reductions, SixteenBitFloatsAreSummedInFloat32) {
  // 257 has no bfloat16, and twice 60000 has no float16.
  const Array ones = full({9}, rank == 0 ? 256 : 1, Dtype::bfloat16);
  group.all_reduce(ones);
  EXPECT_TRUE(same(ones, full({9}, 255 + size, Dtype::bfloat16)));

  const Array large = full({9}, 60000, Dtype::float16);
  group.all_reduce(large, ReduceOp::mean);
  EXPECT_TRUE(same(large, full({9}, 60000, Dtype::float16)));
  detail::all_reduce_segments(group, std::array{Segment{large, ReduceOp::sum, true}}, {8, 8});
  EXPECT_TRUE(same(large, full({9}, 60000, Dtype::float16)));
}

TEST_P(Reductions, MinAndMaxPropagateNanFromAnyRank) {
  for (const Dtype dtype : {Dtype::bfloat16, Dtype::float32, Dtype::float64}) {
    for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
      const Array array = samples(rank, {size + 1}, dtype);
      array.select(0, rank).fill_(NAN);
      group.all_reduce(array, op);
      const auto values = array.to_vector<double>();
      for (int i = 0; i <= size; ++i) EXPECT_EQ(std::isnan(values[i]), i < size) << i;
    }
  }
}

TEST_P(Reductions, ReduceChangesOnlyRoot) {
  for (int root = 0; root < size; ++root) {
    const Array array = shared_copy(samples(rank, {37}));
    const std::uint64_t version = array.version();
    group.reduce(array, root, ReduceOp::max);
    EXPECT_TRUE(same(
        array, rank == root ? reduced({37}, Dtype::float32, ReduceOp::max) : samples(rank, {37})));
    EXPECT_EQ(array.version() != version, rank == root);
  }
}

TEST_P(Reductions, ReduceScatterGivesEachRankItsPart) {
  const Array array = samples(rank, {3, (2 * size) + 1});
  const Array total = reduced(array.shape());
  const std::int64_t begin = rank == 0 ? 0 : (2 * rank) + 1;
  EXPECT_TRUE(
      same(group.reduce_scatter(array, ReduceOp::sum, -1), total.slice(1, begin, (2 * rank) + 3)));

  Group::Sizes all_to_last(size, 0);
  all_to_last.back() = 3;
  EXPECT_TRUE(same(group.reduce_scatter(array, ReduceOp::sum, 0, all_to_last),
                   total.slice(0, 0, all_to_last[rank])));
  EXPECT_TRUE(same(array, samples(rank, array.shape())));
}

TEST_P(Reductions, SegmentsShareOneHandshake) {
  const std::array segments{Segment{shared_copy(samples(rank, {70})), ReduceOp::sum, true},
                            Segment{samples(rank, {21}, Dtype::float64), ReduceOp::sum, true},
                            Segment{samples(rank, {19}, Dtype::int32), ReduceOp::sum},
                            Segment{samples(rank, {0}), ReduceOp::sum},
                            Segment{samples(rank, {5}), ReduceOp::mean},
                            Segment{shared_copy(samples(rank, {80}, Dtype::uint8)), ReduceOp::max}};
  const std::uint64_t handshakes = detail::handshake_count(group);
  // Two ranks count 16, so NCCL, which divides before it sums, is exact too.
  const double total = detail::all_reduce_segments(group, segments, {rank + 2.0, rank + 7.5});
  EXPECT_EQ(detail::handshake_count(group), handshakes + 1);
  EXPECT_EQ(total, (size * 7.5) + (size * last / 2.0));

  for (const auto& [array, op, weighted, ready, travels_as, may_stay_in_flight] : segments) {
    const Array weighted_mean = tabulate(array.shape(), array.dtype(), [&](std::int64_t i) {
      double sum = 0;
      for (int r = 0; r < size; ++r) sum += (r + 2) * sample(r, i);
      return is_floating(array.dtype()) ? sum / total : 0;
    });
    EXPECT_TRUE(same(array, weighted ? weighted_mean : reduced(array.shape(), array.dtype(), op)));
  }
}

TEST_P(Reductions, AScaleOfZeroAddsNothingAndATotalOfZeroDoesNotDivide) {
  const Array array = full({20}, rank == 0 ? NAN : 3);
  const std::array segments{Segment{array, ReduceOp::sum, true}};
  const detail::Weight weight = rank == 0 ? detail::Weight{0, 1} : detail::Weight{1, 0};
  EXPECT_EQ(detail::all_reduce_segments(group, segments, weight), 1);
  EXPECT_TRUE(same(array, full({20}, 3 * last)));

  array.fill_(1);
  EXPECT_EQ(detail::all_reduce_segments(group, segments, {2, 0}), 0);
  EXPECT_TRUE(same(array, full({20}, 2 * size)));
}

TEST_P(Reductions, AGroupOfOneLeavesAMeanOfItsOwnAlone) {
  const Group alone = group.split(rank);
  const Array array = full({4}, 3e38);
  const std::uint64_t version = array.version();
  const std::array segments{Segment{array, ReduceOp::sum, true}};
  EXPECT_EQ(detail::all_reduce_segments(alone, segments, {49, 49}), 49);
  EXPECT_TRUE(same(array, full({4}, 3e38)));
  EXPECT_EQ(array.version(), version);
}

TEST_P(Reductions, WorkWhereSomeMachinesRefuseSharedMemory) {
  for (const std::size_t limit : {0, 64 << 10}) {
    auto cramped = options();
    if (cramped.machine == GetParam().machine_of(last)) cramped.shared_bytes_limit = limit;
    cramped.chunk_bytes = 4096;
    const Group small = make_group(cramped);
    const Array array = small.allocate_shared({20000}, Dtype::float32, home);
    EXPECT_TRUE(same(array, full({20000}, 0)));
    EXPECT_FALSE(rank == last && is_shared_in(small, array));
    array.copy_(samples(rank, {20000}));
    small.all_reduce(array);
    EXPECT_TRUE(same(array, reduced({20000})));
  }
}

RUN_IN_EVERY_LAYOUT(Reductions);
RUN_ON_DEVICES(Reductions);

}  // namespace
}  // namespace lockstep::test
