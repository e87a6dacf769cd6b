// NCCL as a backend of Group, on two ranks with a GPU each. The values that it gives are checked by
// the conformance suite, which cannot tell whether NCCL carried them.

#include <cuda_host.h>
#include <nccl_host.h>

#include <future>

#include <lockstep/array/cuda/api.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/core/segments.h>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;
using detail::poll_for;
using detail::Segment;
using nccl_host::controls;

/// Holds up the later work of a GPU for as long as it lives.
class StreamBlocker {
 public:
  explicit StreamBlocker(Device gpu) : stream_(gpu.index()) {
    cuda_host::enqueue_polled(stream_.get(),
                              [alive = std::weak_ptr(alive_)] { return alive.expired(); });
    detail::backend_of(gpu).wait_for(detail::cuda::record_event(gpu.index(), stream_.get()));
  }

 private:
  std::shared_ptr<int> alive_ = std::make_shared<int>();
  detail::cuda::OwnedStream stream_;
};

class Nccl : public Conformance {
 public:
  void TearDown() override {
    Group::world().barrier();
    controls().stalled = controls().abort_hangs = controls().network_fails = false;
  }

  static bool calls_nccl(const std::function<void()>& action) {
    const std::int64_t before = controls().calls;
    action();
    return controls().calls > before;
  }

  /// Starts an all_reduce that gets past the handshake, and then sticks in the last rank's NCCL.
  Work stick_in_nccl(const Group& doomed, const Array& array) const {
    doomed.all_reduce(array);
    controls().stalled = rank == last;
    const std::int64_t before = controls().calls;
    Work work = doomed.all_reduce_async(array);
    EXPECT_TRUE(poll_for(20s, [&] { return controls().calls > before; }));
    Group::world().barrier();
    return work;
  }
};

TEST_P(Nccl, CarriesAllButFloatingPointMinAndMax) {
  for (const Dtype dtype : all_dtypes) {
    const Array array = samples(rank, {4, 3}, dtype);
    EXPECT_TRUE(calls_nccl([&] { group.all_reduce(array); }));
    EXPECT_EQ(calls_nccl([&] { group.all_reduce(array, ReduceOp::min); }), !is_floating(dtype));
  }
  const Array array = samples(rank, {4, 3});
  EXPECT_TRUE(calls_nccl([&] { group.all_reduce(array, ReduceOp::mean); }));
  EXPECT_TRUE(calls_nccl([&] { group.broadcast(array, last); }));
  EXPECT_TRUE(calls_nccl([&] { group.reduce(array, last); }));
  EXPECT_TRUE(calls_nccl([&] { group.scatter(array, last); }));
  EXPECT_TRUE(calls_nccl([&] { group.gather(array, last); }));
  for (const int dim : {0, 1}) {
    EXPECT_TRUE(calls_nccl([&] { group.all_gather(array, dim); }));
    EXPECT_TRUE(calls_nccl([&] { group.reduce_scatter(array, ReduceOp::sum, dim); }));
    EXPECT_TRUE(calls_nccl([&] { group.all_to_all(array, dim); }));
  }
  const std::array segments{Segment{Array::zeros({3})}, Segment{array, ReduceOp::sum, true}};
  EXPECT_TRUE(calls_nccl([&] { detail::all_reduce_segments(group, segments, {2, 3}); }));
  EXPECT_TRUE(calls_nccl([&] {
    detail::gather_in_place(group, std::array{full({200}, 1)}, detail::Call::Kind::sharded_step, 0);
  }));
}

TEST_P(Nccl, WaitsForEarlierWorkButNotForLater) {
  const Array array = full({40}, 1);
  std::promise<void> jobs_may_start;
  group.submit([&] { jobs_may_start.get_future().wait(); });
  group.all_reduce_async(array);
  group.broadcast_async(array, last);
  const auto part = group.reduce_scatter_async(array);
  const auto traded = group.all_to_all_async(array);
  const auto joined = group.all_gather_async(array);
  group.all_reduce_async(array, ReduceOp::max);  // This one is staged.
  const Work work = group.all_reduce_async(array, ReduceOp::mean);
  {
    const StreamBlocker later_work(home);
    jobs_may_start.set_value();
    EXPECT_TRUE(poll_for(20s, [&] { return work.done(); }));
  }
  work.wait();
  EXPECT_TRUE(same(array, full({40}, 2)));
  EXPECT_TRUE(same(part.get(), full({20}, 4)));
  EXPECT_TRUE(same(traded.get(), full({40}, 2)));
  EXPECT_TRUE(same(joined.get(), full({80}, 2)));
}

TEST_P(Nccl, WeightsKeepThePrecisionOfTheirDtype) {
  const std::array segments{Segment{full({1}, rank + 1), ReduceOp::sum, true},
                            Segment{full({1}, rank + 1, Dtype::float64), ReduceOp::sum, true}};
  detail::all_reduce_segments(group, segments, {rank + 0.1, rank + 3.0});
  EXPECT_FLOAT_EQ(segments[0].array.item<float>(), 2.3F / 7);
  EXPECT_DOUBLE_EQ(segments[1].array.item<double>(), 2.3 / 7);
}

TEST_P(Nccl, RanksMayChangeTheirGpus) {
  for (const int shift : {0, 1, 0}) {
    const Array array = queued_on(device((rank + shift) % 2), Array::full({5}, rank + 1));
    EXPECT_TRUE(calls_nccl([&] { group.all_reduce(array); }));
    EXPECT_EQ(array.to_vector<int>(), std::vector(5, 3));
  }
}

TEST_P(Nccl, GroupsTakeTurnsWhateverTheOrderOfTheirCalls) {
  const std::array groups{group, group.duplicate()};
  const std::array arrays{full({30}, 1), full({30}, 3)};
  std::vector<Work> work;
  for (const int which : {rank, 1 - rank}) {
    for (int round = 0; round < 20; ++round) {
      work.push_back(groups.at(which).all_reduce_async(arrays.at(which)));
    }
  }
  for (const Work& each : work) each.wait();
  EXPECT_TRUE(same(arrays[0], full({30}, 1 << 20)));
  EXPECT_TRUE(same(arrays[1], full({30}, 3 << 20)));
}

TEST_P(Nccl, AllStageWithOneWarningWhereOneRankCannotJoin) {
  auto reluctant = options();
  reluctant.use_nccl = rank != last;
  const Group staged = make_group(reluctant);
  const Array own = full({5}, 1);
  const Array on_one_gpu = queued_on(device(0), Array::full({5}, 1));
  testing::internal::CaptureStderr();
  EXPECT_FALSE(calls_nccl([&] { group.all_reduce(on_one_gpu); }));
  EXPECT_FALSE(calls_nccl([&] { staged.all_reduce(own); }));
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            rank > 0
                ? ""
                : "lockstep: warning: rank 0 and rank 1 share a GPU, which NCCL does not allow, so "
                  "collectives on GPUs take a slower path through the host\n");
  EXPECT_TRUE(same(own, full({5}, 2)));
  EXPECT_EQ(on_one_gpu.to_vector<int>(), std::vector(5, 2));
}

TEST_P(Nccl, RanksShareAGpuIfTheyPoseAsTwoHosts) {
  setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
  const Array array = queued_on(device(0), Array::full({5}, rank + 1));
  EXPECT_TRUE(calls_nccl([&] { group.all_reduce(array); }));
  unsetenv("NCCL_HOSTID");
  EXPECT_EQ(array.to_vector<int>(), std::vector(5, 3));
}

TEST_P(Nccl, BucketsStayInFlightUntilTheLastAndOtherGroupsWaitForThem) {
  const Group other = group.duplicate();
  const Array between = full({9}, 1);
  group.all_reduce(between);
  other.all_reduce(between);
  const std::array buckets{full({9}, 1), full({9}, 2), full({9}, 3)};
  const auto send = [&](const Array& bucket, bool may_stay) {
    detail::all_reduce_segments(
        group, std::array{Segment{.array = bucket, .may_stay_in_flight = may_stay}});
  };
  controls().stalled = true;
  send(buckets[0], true);
  send(buckets[1], true);
  const Work work = other.all_reduce_async(between);
  EXPECT_FALSE(poll_for(100ms, [&] { return work.done(); }));
  controls().stalled = false;
  work.wait();
  send(buckets[2], false);
  EXPECT_TRUE(same(between, full({9}, 8)));
  for (int index = 0; index < 3; ++index)
    EXPECT_TRUE(same(buckets.at(index), full({9}, 2 * index + 2)));
}

TEST_P(Nccl, AbortEndsABucketInFlightAndSparesOtherGroups) {
  const Group doomed = group.duplicate();
  const Array bucket = full({9}, 1);
  doomed.all_reduce(bucket);
  controls().stalled = rank == last;
  detail::all_reduce_segments(doomed,
                              std::array{Segment{.array = bucket, .may_stay_in_flight = true}});
  Group::world().barrier();
  if (rank == last) doomed.abort("the disk is full");
  EXPECT_GROUP_ERROR(doomed.all_reduce(bucket), "the disk is full");
  controls().stalled = false;
  const Array array = full({9}, 1);
  group.all_reduce(array);
  EXPECT_TRUE(same(array, full({9}, 2)));
}

TEST_P(Nccl, TheWorldObeysItsVariable) {
  const Array array = full({5}, 1);
  EXPECT_EQ(calls_nccl([&] { Group::world().all_reduce(array); }),
            detail::environment_number("LOCKSTEP_NCCL") != 0);
  EXPECT_TRUE(same(array, full({5}, 2)));
}

TEST_P(Nccl, AGroupOfOneNeverWaitsForItsGpu) {
  const Group alone = group.split(rank);
  const Array array = full({4, 3}, 6);
  const std::int64_t before = cuda_host::host_synchronizations();
  alone.all_reduce(array.transpose(0, 1), ReduceOp::max);
  alone.broadcast(array, 0);
  alone.reduce(array, 0);
  detail::all_reduce_segments(alone, std::array{Segment{array, ReduceOp::sum, true}}, {2, 3});
  const Array result =
      alone.all_to_all(alone.scatter(alone.reduce_scatter(alone.all_gather(array, 1)), 0));
  EXPECT_EQ(cuda_host::host_synchronizations(), before);
  EXPECT_TRUE(same(result, full({4, 3}, 4)));
}

TEST_P(Nccl, MismatchedSizesDoNotReachIt) {
  group.all_reduce(full({4}, 1));
  EXPECT_FALSE(calls_nccl([&] {
    EXPECT_GROUP_ERROR(group.all_reduce(full({4 + rank}, 1)), "disagree", "[4]", "[5]");
  }));
}

TEST_P(Nccl, TheDeadlineEndsAWait) {
  auto impatient = options();
  impatient.timeout = rank == 0 ? 1 : impatient.timeout;
  const Group doomed = make_group(impatient);
  EXPECT_GROUP_ERROR(stick_in_nccl(doomed, full({9}, 1)).wait(), "all_reduce", "waited 1 s");
}

TEST_P(Nccl, AbortEndsAWaitAndSparesOtherGroups) {
  const Group doomed = group.duplicate();
  const Work work = stick_in_nccl(doomed, full({9}, 1));
  if (rank == last) doomed.abort("the disk is full");
  EXPECT_GROUP_ERROR(work.wait(), "rank 1", "the disk is full");
  controls().stalled = false;
  const Array array = full({9}, 1);
  EXPECT_TRUE(calls_nccl([&] { group.all_reduce(array); }));
  EXPECT_TRUE(same(array, full({9}, 2)));
}

TEST_P(Nccl, AnAbortThatHangsIsLeftBehindWithItsMemory) {
  std::weak_ptr<Array> memory;
  {
    const auto owner = std::make_shared<Array>(full({9}, 1));
    memory = owner;
    const Work work =
        stick_in_nccl(group, Array::wrap(owner->data(), {9}, Dtype::float32, owner, home));
    controls().abort_hangs = true;
    Group::world().barrier();
    if (rank == 0) group.abort("enough");
    EXPECT_GROUP_ERROR(work.wait(), "rank 0", "enough");
  }
  EXPECT_FALSE(memory.expired());
  controls().abort_hangs = false;
  EXPECT_TRUE(poll_for(20s, [&] { return memory.expired(); }));
}

TEST_P(Nccl, AnErrorOfItsOwnReachesEveryRank) {
  const Work work = stick_in_nccl(group, full({9}, 1));
  controls().network_fails = rank == last;
  EXPECT_GROUP_ERROR(work.wait(), "the network is down", "LOCKSTEP_NCCL=0");
}

INSTANTIATE_TEST_SUITE_P(TwoGpus, Nccl, testing::Values(device_layouts[0]),
                         testing::PrintToStringParamName());

// Votes and uneven parts among a number of ranks that is no power of two.
TEST(NcclOnThreeGpus, SumsAndJoins) {
  const Group group = Group::world().duplicate();
  const Array array = queued_on(device(group.rank()), Array::full({4}, group.rank() + 1));
  Array joined;
  EXPECT_TRUE(Nccl::calls_nccl([&] { joined = group.all_gather(group.reduce_scatter(array)); }));
  EXPECT_EQ(joined.to_vector<int>(), std::vector(4, 6));
}

}  // namespace
}  // namespace lockstep::test
