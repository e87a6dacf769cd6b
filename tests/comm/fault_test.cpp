// Each test breaks a group of its own. The world stays whole, and keeps the ranks in step.

#include <fmt/core.h>

#include <chrono>
#include <optional>
#include <thread>

#include <lockstep/comm/core/segments.h>

#include "comm/layouts.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;

class Faults : public InEveryLayout {
 public:
  void SetUp() override {
    if (size == 1) GTEST_SKIP() << "takes two ranks";
  }

  /// The last rank makes `odd` where the others make `usual`.
  using Action = std::function<void(const Group&)>;
  void expect_mismatch(const Action& usual, const std::string& usual_text, const Action& odd,
                       const std::string& odd_text) const {
    const Group doomed = group.duplicate();
    EXPECT_GROUP_ERROR((rank == last ? odd : usual)(doomed), "rank 0 called " + usual_text,
                       last_name + " called " + odd_text);
    EXPECT_GROUP_ERROR(doomed.barrier(), "barrier", "disagree");
  }

  const std::string last_name = fmt::format("rank {}", last);
};

TEST_P(Faults, AMismatchShowsBothSidesAndWritesNothing) {
  const Array array = samples(rank, {4, 6});
  const auto expect_against_sum = [&](const Action& odd, const std::string& text) {
    expect_mismatch([&](const Group& g) { g.all_reduce(array); }, "all_reduce(float32 [4, 6], sum)",
                    odd, text);
  };
  expect_against_sum([&](const Group& g) { g.barrier(); }, "barrier()");
  expect_against_sum([&](const Group& g) { g.all_reduce(array, ReduceOp::max); },
                     "all_reduce(float32 [4, 6], max)");
  expect_against_sum([&](const Group& g) { g.all_reduce(array.to(Dtype::int32)); },
                     "all_reduce(int32 [4, 6], sum)");
  expect_against_sum([&](const Group& g) { g.all_reduce_async(array.select(0, 0)).wait(); },
                     "all_reduce(float32 [6], sum)");
  expect_mismatch(
      [&](const Group& g) { g.broadcast(array, 0); }, "broadcast(float32 [4, 6], root 0)",
      [&](const Group& g) { g.broadcast(array, 1); }, "broadcast(float32 [4, 6], root 1)");
  expect_mismatch([&](const Group& g) { g.all_gather(array); }, "all_gather(float32 [*, 6]",
                  [&](const Group& g) { g.all_gather(array.transpose(0, 1)); },
                  "all_gather(float32 [*, 4]");
  EXPECT_TRUE(same(array, samples(rank, {4, 6})));
}

TEST_P(Faults, AMismatchInALaterSegmentIsFound) {
  const auto with_second = [](std::int64_t length) {
    return [length](const Group& g) {
      detail::all_reduce_segments(g, std::array{detail::Segment{Array::zeros({2})},
                                                detail::Segment{Array::zeros({length})}});
    };
  };
  const std::string text = "all_reduce(float32 [2], sum, layout";
  expect_mismatch(with_second(3), text, with_second(4), text);
}

// The watchdog, which names the rank that is missing, has tests of its own.
TEST_P(Faults, ALimitOfItsOwnBreaksAGroupOnEveryRank) {
  auto impatient = options();
  impatient.timeout = 0.1;
  const Group doomed = make_group(impatient);
  if (rank != last) {
    EXPECT_GROUP_ERROR(doomed.barrier(), "waited 0.1 s in collective 1");
  }
  group.barrier();
  EXPECT_GROUP_ERROR(doomed.barrier(), "waited 0.1 s", "LOCKSTEP_TIMEOUT");
}

TEST_P(Faults, AbortReachesThoseWhoWait) {
  if (rank == last) {
    std::this_thread::sleep_for(20ms);
    group.abort("the disk is full");
  }
  EXPECT_GROUP_ERROR(group.all_reduce(Array::zeros({99})), "all_reduce", last_name, "disk is full");
}

TEST_P(Faults, AbortReachesThoseWhoComeLaterAndSparesOtherGroups) {
  const Group doomed = group.duplicate();
  if (rank == last) doomed.abort("the disk is full");
  group.barrier();
  EXPECT_GROUP_ERROR(doomed.barrier_async().wait(), last_name, "the disk is full");
  group.barrier();
}

TEST_P(Faults, AbortSparesACollectiveThatItsRankHasSeenThrough) {
  const Array array = samples(rank, {300});
  group.broadcast(array, last);
  if (rank == last) group.abort("too late to matter");
  EXPECT_TRUE(same(array, samples(last, {300})));
}

TEST_P(Faults, AbortEndsAWaitOfItsOwnRank) {
  if (rank == last) {
    const Work work = group.barrier_async();
    std::this_thread::sleep_for(5ms);
    group.abort("enough");
    EXPECT_GROUP_ERROR(work.wait(), last_name, "enough");
  }
  Group::world().barrier();
}

TEST_P(Faults, DestroyingAGroupEndsItsWorkAndTellsItsPeers) {
  std::optional<Group> doomed = group.duplicate();
  if (rank == last) {
    const std::array work{doomed->barrier_async(), doomed->barrier_async()};
    std::this_thread::sleep_for(5ms);
    doomed.reset();
    for (const Work& lost : work) EXPECT_GROUP_ERROR(lost.wait(), "group");
  }
  group.barrier();
  if (rank != last) {
    EXPECT_GROUP_ERROR(doomed->barrier(), last_name, "has left");
  }
}

TEST_P(Faults, ASubgroupAlsoGivesTheRankInTheJob) {
  const Group rest = group.split(rank == 0 ? 0 : 1);
  if (rank == last) rest.abort("no more");
  if (rank == 0) return;
  EXPECT_GROUP_ERROR(rest.barrier(), fmt::format("rank {} (rank {} of the job)", last - 1, last));
}

RUN_IN_EVERY_LAYOUT(Faults);

}  // namespace
}  // namespace lockstep::test
