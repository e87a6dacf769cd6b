#include <atomic>
#include <chrono>
#include <future>
#include <optional>
#include <thread>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;

class Async : public Conformance {};

TEST_P(Async, TwinsGiveWhatBlockingCallsDo) {
  const auto fresh = [&] { return samples(rank, {9, 4}); };
  const std::array in_place{fresh(), fresh(), fresh()};
  const std::array work{group.all_reduce_async(in_place[0], ReduceOp::min),
                        group.broadcast_async(in_place[1], last),
                        group.reduce_async(in_place[2], last), group.barrier_async()};
  const auto all_gathered = group.all_gather_async(fresh(), 1);
  const auto gathered = group.gather_async(fresh(), last, 1);
  const auto scattered = group.scatter_async(fresh(), last, 1);
  const auto reduced = group.reduce_scatter_async(fresh(), ReduceOp::max, 1);
  const auto exchanged = group.all_to_all_async(fresh(), 1);
  const auto half = group.split_async(rank % 2);

  const std::array expected{fresh(), fresh(), fresh()};
  group.all_reduce(expected[0], ReduceOp::min);
  group.broadcast(expected[1], last);
  group.reduce(expected[2], last);
  for (const Work& earlier : work) EXPECT_TRUE(earlier.done());
  for (std::size_t i = 0; i < 3; ++i) EXPECT_TRUE(same(in_place.at(i), expected.at(i)));
  EXPECT_TRUE(same(all_gathered.get(), group.all_gather(fresh(), 1)));
  EXPECT_TRUE(rank == last ? static_cast<bool>(same(gathered.get(), all_gathered.get()))
                           : !gathered.get().defined());
  EXPECT_TRUE(same(scattered.get(), group.scatter(fresh(), last, 1)));
  EXPECT_TRUE(same(reduced.get(), group.reduce_scatter(fresh(), ReduceOp::max, 1)));
  EXPECT_TRUE(same(exchanged.get(), group.all_to_all(fresh(), 1)));
  EXPECT_EQ(half.get().rank(), rank / 2);
}

TEST_P(Async, AdvancesWhileTheCallerIsElsewhere) {
  const Array array = full({200}, 1);
  const std::uint64_t version = array.version();
  group.all_reduce_async(array);
  EXPECT_NE(array.version(), version);
  const auto finished = std::make_shared<std::promise<void>>();
  group.submit([finished] { finished->set_value(); });
  ASSERT_EQ(finished->get_future().wait_for(20s), std::future_status::ready);
  EXPECT_TRUE(same(array, full({200}, size)));
}

TEST_P(Async, ABarrierWaitsForTheLastRank) {
  const Group side = group.duplicate();
  Work barrier;
  if (rank != last) barrier = group.barrier_async();
  std::this_thread::sleep_for(20ms);
  EXPECT_EQ(barrier.done(), rank == last);
  side.barrier();
  if (rank == last) group.barrier();
  barrier.wait();
}

TEST_P(Async, DuplicatesKeepOrdersOfTheirOwn) {
  const Group other = group.duplicate();
  const Array first = full({50}, 1);
  const Array second = full({50}, 100);
  const Work work = rank % 2 == 0 ? group.all_reduce_async(first) : other.all_reduce_async(second);
  rank % 2 == 0 ? other.all_reduce(second) : group.all_reduce(first);
  work.wait();
  EXPECT_TRUE(same(first, full({50}, size)));
  EXPECT_TRUE(same(second, full({50}, 100 * size)));
}

TEST_P(Async, JobsMakeBlockingCallsAndKeepTheirFailures) {
  const Array array = full({3}, 1);
  std::thread::id runner;
  const Work failing = group.submit([&] {
    runner = std::this_thread::get_id();
    group.all_reduce(array);
    throw Error("out of cheese");
  });
  const Work waiting = group.submit([&] { group.submit([] {}).wait(); });
  group.all_reduce(array);
  EXPECT_ERROR(failing.wait(), "out of cheese");
  EXPECT_ERROR(waiting.wait(), "later work of its own group");
  EXPECT_NE(runner, std::this_thread::get_id());
  EXPECT_TRUE(same(array, full({3}, size * size)));
}

TEST_P(Async, WithNoThreadJobsRunOnTheOneThatWaits) {
  auto threadless = options();
  threadless.use_thread = false;
  const Group quiet = make_group(threadless);
  const Array array = full({40}, 1);
  std::thread::id runner;
  quiet.all_reduce_async(array);
  const Work work = quiet.submit([&] { runner = std::this_thread::get_id(); });
  EXPECT_FALSE(work.done());
  work.wait();
  EXPECT_EQ(runner, std::this_thread::get_id());
  quiet.all_reduce_async(array);
  quiet.barrier();
  EXPECT_TRUE(same(array, full({40}, size * size)));
}

TEST_P(Async, AJobMayHoldTheLastHandleToItsGroup) {
  std::promise<void> released;
  const Array array = full({3}, 1);
  std::optional<Group> brief = group.duplicate();
  const Work work = brief->submit([&, own = *brief] {
    released.get_future().wait();
    own.all_reduce(array);
  });
  brief.reset();
  released.set_value();
  work.wait();
  EXPECT_TRUE(same(array, full({3}, size)));
}

RUN_IN_EVERY_LAYOUT(Async);
RUN_ON_DEVICES(Async);

}  // namespace
}  // namespace lockstep::test
