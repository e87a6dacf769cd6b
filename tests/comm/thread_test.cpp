// Threads that share a group. Each test that breaks one has a group of its own.

#include <array>
#include <future>
#include <latch>
#include <semaphore>
#include <thread>

#include "comm/layouts.h"

namespace lockstep::test {
namespace {

/// A thread that runs what it is given, while the giver waits.
class OtherThread {
 public:
  OtherThread() = default;
  OtherThread(const OtherThread&) = delete;
  ~OtherThread() { run(nullptr); }

  void run(std::function<void()> action) {
    action_ = std::move(action);
    given_.release();
    done_.acquire();
  }

 private:
  void serve() {
    for (bool goes_on = true; goes_on; done_.release()) {
      given_.acquire();
      goes_on = action_ != nullptr;
      if (goes_on) action_();
    }
  }

  std::function<void()> action_;
  std::binary_semaphore given_{0};
  std::binary_semaphore done_{0};
  std::jthread thread_{[this] { serve(); }};
};

class Threads : public InEveryLayout {
 public:
  /// Whether the sum of `value` over all ranks comes back right.
  bool sums(const Group& ranks, double value, bool in_background = false) const {
    const Array array = Array::full({4}, value);
    in_background ? ranks.all_reduce_async(array).wait() : ranks.all_reduce(array);
    return same(array, Array::full({4}, value * size));
  }
};

TEST_P(Threads, TwoAtOnceGetAnErrorAndNoWrongSum) {
  if (size == 1) GTEST_SKIP() << "takes two ranks";
  for (const bool in_background : {false, true}) {
    const Group doomed = group.duplicate();
    std::latch both_run(2);
    const auto sum_until_refused = [&](double value) {
      both_run.arrive_and_wait();
      EXPECT_GROUP_ERROR(
          [&] {
            for (int i = 0; i < 100'000; ++i) ASSERT_TRUE(sums(doomed, value, in_background));
          }(),
          "thread", "duplicate()");
    };
    const std::jthread one(sum_until_refused, 1);
    const std::jthread other(sum_until_refused, 100);
  }
}

TEST_P(Threads, AnotherOrderOnAnotherRankIsAnErrorWithoutAnyOverlap) {
  if (size == 1) GTEST_SKIP() << "takes two ranks";
  for (const bool in_background : {false, true}) {
    const Group doomed = group.duplicate();
    const auto expect_refusal = [&](double value) {
      EXPECT_GROUP_ERROR(sums(doomed, value, in_background), "disagree", "from another thread");
    };
    if (rank != last) expect_refusal(1);
    OtherThread().run([&] { expect_refusal(100); });
    if (rank == last) expect_refusal(1);
  }
}

TEST_P(Threads, TwoNewThreadsInAnotherOrderAreFoundWhenTheSecondCalls) {
  if (size == 1) GTEST_SKIP() << "takes two ranks";
  const Group doomed = group.duplicate();
  std::array<OtherThread, 2> threads;
  const std::size_t first = rank == last ? 1 : 0;
  threads.at(first).run([&] { doomed.barrier(); });
  threads.at(1 - first).run([&] { EXPECT_GROUP_ERROR(doomed.barrier(), "from another thread"); });
}

TEST_P(Threads, AGroupMayBeHandedFromThreadToThread) {
  OtherThread lasting;
  const Array pending = Array::full({4}, 5);
  Work work;
  lasting.run([&] { work = group.all_reduce_async(pending); });
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(sums(group, 1));
    lasting.run([&] { EXPECT_TRUE(sums(group, 2, /*in_background=*/true)); });
    EXPECT_TRUE(std::async(std::launch::async, [&] { return sums(group, 3); }).get());
    group.submit([&] { EXPECT_TRUE(sums(group, 4)); }).wait();
  }
  work.wait();
  EXPECT_TRUE(same(pending, Array::full({4}, 5 * size)));
}

TEST_P(Threads, EachMayHaveADuplicate) {
  const auto sum_often = [&](const Group& own, double value) {
    for (int i = 0; i < 20; ++i) EXPECT_TRUE(sums(own, value));
  };
  const std::array groups{group.duplicate(), group.duplicate()};
  const std::jthread one(sum_often, groups[0], 1);
  const std::jthread other(sum_often, groups[1], 100);
}

TEST_P(Threads, WithoutTheCheckAnyThreadMayMakeAnyCall) {
  const Group unchecked = detail::duplicate_for_any_thread(group);
  const auto sum = [&] { EXPECT_TRUE(sums(unchecked, 1)); };
  rank == last ? OtherThread().run(sum) : sum();
}

// Through shared memory and over MPI, which are the two kinds of handshake.
INSTANTIATE_TEST_SUITE_P(Comm, Threads, testing::Values(layouts[0], layouts[1]),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace lockstep::test
