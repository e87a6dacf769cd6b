#include <algorithm>

#include <lockstep/array/core/access.h>
#include <lockstep/comm/core/segments.h>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

class Movement : public Conformance {
 public:
  /// Rank r has 3r columns, so rank 0 has none.
  Array columns_of(int owner, Dtype dtype) const { return samples(owner, {5, 3L * owner}, dtype); }
  static std::int64_t columns_before(int owner) { return 3L * owner * (owner - 1) / 2; }

  Array all_columns(Dtype dtype) const {
    Array all = empty({5, columns_before(size)}, dtype);
    for (int r = 0; r < size; ++r) {
      all.slice(1, columns_before(r), columns_before(r + 1)).copy_(columns_of(r, dtype));
    }
    return all;
  }

  Group::Sizes column_counts() const {
    Group::Sizes counts(size);
    for (int r = 0; r < size; ++r) counts[r] = 3L * r;
    return counts;
  }
};

TEST_P(Movement, BroadcastsFromEveryRoot) {
  for (int root = 0; root < size; ++root) {
    for (const std::int64_t length : {0, 1, 63, 64, 65, 127, 128, 129}) {
      const Array array = samples(rank, {length}, Dtype::uint8);
      group.broadcast(array, root);
      EXPECT_TRUE(same(array, samples(root, {length}, Dtype::uint8)));
    }
  }
}

TEST_P(Movement, BroadcastsIntoStridedArraysOfEveryDtype) {
  for (const Dtype dtype : all_dtypes) {
    const Array array = samples(rank, {4, 9}, dtype);
    const std::uint64_t version = array.version();
    group.broadcast(array.transpose(0, 1), last);
    EXPECT_TRUE(same(array, samples(last, {4, 9}, dtype)));
    EXPECT_EQ(array.version() != version, rank != last);
  }
}

TEST_P(Movement, AllGatherJoinsUnevenParts) {
  for (const Dtype dtype : all_dtypes) {
    const auto [joined, sizes] = group.all_gather_with_sizes(columns_of(rank, dtype), -1);
    EXPECT_TRUE(same(joined, all_columns(dtype)));
    EXPECT_EQ(sizes, column_counts());
    EXPECT_TRUE(same(group.all_gather(columns_of(rank, dtype).transpose(0, 1)),
                     all_columns(dtype).transpose(0, 1)));
  }
}

TEST_P(Movement, AllGatherTakesScalarsAndText) {
  EXPECT_TRUE(same(group.all_gather(full({}, rank)),
                   tabulate({size}, Dtype::float32, [](std::int64_t i) { return i; })));

  const auto text_of = [](int r) { return std::string(50UL * r, static_cast<char>(0xfe - r)); };
  const std::vector<std::string> texts = detail::all_gather_text(group, text_of(rank));
  ASSERT_EQ(texts.size(), size);
  for (int r = 0; r < size; ++r) EXPECT_EQ(texts[r], text_of(r));
}

TEST_P(Movement, ScatterUndoesGather) {
  for (int turn = 0; turn < std::ssize(all_dtypes); ++turn) {
    const Dtype dtype = all_dtypes.at(turn);
    const int root = turn % size;
    const auto [joined, sizes] = group.gather_with_sizes(columns_of(rank, dtype), root, 1);
    EXPECT_EQ(sizes, column_counts());
    EXPECT_TRUE(rank == root ? static_cast<bool>(same(joined, all_columns(dtype)))
                             : !joined.defined());
    EXPECT_TRUE(same(group.scatter(joined, root, 1, sizes),
                     columns_of(rank, dtype).to(rank == root ? home : Device())));
  }
}

TEST_P(Movement, ScatterCopesWithFewerRowsThanRanks) {
  const Array part = group.scatter(samples(rank, {2, 3}), last);
  const std::int64_t end = size == 1 ? 2 : std::min(rank + 1, 2);
  EXPECT_TRUE(same(part, samples(last, {2, 3}).slice(0, std::min(rank, 2), end)));
}

TEST_P(Movement, AllToAllTransposesRanks) {
  const auto from_to = [](std::int64_t from, std::int64_t to) { return (from * 10) + to; };
  const Array even =
      tabulate({size}, Dtype::int32, [&](std::int64_t i) { return from_to(rank, i); });
  EXPECT_TRUE(same(group.all_to_all(even), tabulate({size}, Dtype::int32, [&](std::int64_t i) {
                     return from_to(i, rank);
                   })));

  for (const Dtype dtype : all_dtypes) {
    const Shape shape{5, columns_before(size)};
    const Array arrived = group.all_to_all(samples(rank, shape, dtype), 1, column_counts());
    ASSERT_EQ(arrived.shape(), (Shape{5, 3L * rank * size}));
    for (int r = 0; r < size; ++r) {
      EXPECT_TRUE(
          same(arrived.slice(1, 3L * rank * r, 3L * rank * (r + 1)),
               samples(r, shape, dtype).slice(1, columns_before(rank), columns_before(rank + 1))));
    }
  }
}

TEST_P(Movement, SplitMakesIndependentGroups) {
  const Group half = group.split(rank % 2 == 0 ? -5 : 8);
  EXPECT_EQ(half.rank(), rank / 2);
  EXPECT_EQ(half.size(), (size + 1 - (rank % 2)) / 2);
  if (rank % 2 == 0) half.barrier();
  const Array sum = half.allocate_shared({1}, Dtype::float32, home);
  sum.fill_(rank);
  half.all_reduce(sum);
  EXPECT_EQ(sum.item<int>(), half.size() * (half.size() - 1 + (rank % 2)));
  group.barrier();
}

TEST_P(Movement, LocalRanksCountWithinAMachine) {
  int before = 0;
  int all = 0;
  for (int r = 0; r < size; ++r) {
    if (GetParam().machine_of(r) != GetParam().machine_of(rank)) continue;
    before += r < rank ? 1 : 0;
    ++all;
  }
  EXPECT_EQ(group.local_rank(), before);
  EXPECT_EQ(group.duplicate().local_size(), all);
}

TEST_P(Movement, BadArgumentsLeaveTheGroupUsable) {
  const Array array = Array::zeros({2, 3}, Dtype::int32);
  EXPECT_ERROR(group.all_reduce(array, ReduceOp::mean), "all_reduce", "mean", "int32");
  EXPECT_ERROR(group.all_reduce_async(Array()), "all_reduce", "undefined");
  EXPECT_ERROR(group.broadcast(array, 17), "broadcast", "root 17");
  EXPECT_ERROR(group.reduce(array, -1), "reduce", "root -1");
  EXPECT_ERROR(group.all_gather(array, 2), "all_gather", "[2, 3]", "dimension 2");
  EXPECT_ERROR(group.all_to_all(array, 0, {4, 5}), "all_to_all", "[4, 5]", "length of 2");
  EXPECT_ERROR(group.allocate_shared({-2}), "allocate_shared", "[-2]");
  EXPECT_ERROR(
      detail::all_reduce_segments(group, std::array{detail::Segment{array.transpose(0, 1)}}),
      "contiguous");
  EXPECT_ERROR(
      detail::all_reduce_segments(group, std::array{detail::Segment{array, ReduceOp::sum, true}}),
      "weighted", "int32");
  group.barrier();
}

TEST_P(Movement, WritersRefuseAnArrayThatIsReadOnly) {
  const Array array = detail::ArrayAccess::read_only_while(Array::zeros({2}), [] { return true; });
  EXPECT_ERROR(group.all_reduce(array), "all_reduce", "grad");
  EXPECT_ERROR(group.broadcast_async(array, 0), "broadcast", "grad");
  EXPECT_ERROR(group.reduce(array, 0), "reduce", "grad");
  EXPECT_ERROR(group.all_reduce(Array::zeros({1}).expand({3})), "all_reduce");
  EXPECT_TRUE(same(group.reduce_scatter(array),
                   Array::zeros({2}).slice(0, rank, size == 1 ? 2 : rank + 1)));
}

RUN_IN_EVERY_LAYOUT(Movement);
RUN_ON_DEVICES(Movement);

}  // namespace
}  // namespace lockstep::test
