// What is special to arrays on devices. The other suites run on devices too.

#include <chrono>
#include <future>

#include <lockstep/comm/core/segments.h>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

class DeviceOrder : public Conformance {};

TEST_P(DeviceOrder, SegmentsMayBeOnDifferentDevices) {
  const Array shared = group.allocate_shared({30}, Dtype::float32, home);
  shared.copy_(full({30}, rank + 1));
  const std::array segments{
      detail::Segment{shared, ReduceOp::sum, true, detail::backend_of(home).record()},
      detail::Segment{Array::full({3}, 1, Dtype::int64)},
      detail::Segment{queued_on(device(0), Array::full({7}, 2))},
      detail::Segment{queued_on(device(1), Array::full({7}, rank, Dtype::int32)), ReduceOp::max}};
  detail::all_reduce_segments(group, segments, {2, 0});
  EXPECT_TRUE(same(shared, full({30}, size * (size + 1))));
  EXPECT_TRUE(same(segments[1].array, Array::full({3}, size, Dtype::int64)));
  EXPECT_TRUE(same(segments[2].array, Array::full({7}, 2 * size, Dtype::float32, device(0))));
  EXPECT_TRUE(same(segments[3].array, Array::full({7}, last, Dtype::int32, device(1))));
}

TEST_P(DeviceOrder, SharedMemoryIsOnTheDeviceAskedFor) {
  const Array shared = group.allocate_shared({10}, Dtype::int32, home);
  EXPECT_TRUE(same(shared, full({10}, 0, Dtype::int32)));
  EXPECT_EQ(is_shared_in(group, shared),
            home.kind() == Device::Kind::cpu && GetParam().share_memory && group.local_size() > 1);
}

TEST_P(DeviceOrder, QueuedCollectivesSeeEachOthersResults) {
  const Array array = full({6, 8}, 1);
  const Array columns = array.slice(1, 0, 8, 2);
  group.all_reduce_async(array);
  const auto gathered = group.all_gather_async(array);
  group.all_reduce_async(array.transpose(0, 1));
  group.all_reduce_async(columns);
  group.all_reduce_async(array, ReduceOp::max).wait();
  EXPECT_TRUE(same(gathered.get(), full({6L * size, 8}, size)));
  EXPECT_TRUE(same(columns, full({6, 4}, size * size * size)));
  EXPECT_TRUE(same(array.slice(1, 1, 8, 2), full({6, 4}, size * size)));
}

TEST_P(DeviceOrder, AJobDoesNotWaitForLaterWork) {
  const Array sum = full({50}, 1);
  const Array strided = samples(rank, {4, 5}).transpose(0, 1);
  std::promise<void> jobs_may_start;
  std::promise<void> device_may_go_on;
  group.submit([&] { jobs_may_start.get_future().wait(); });
  group.all_reduce_async(sum);
  group.broadcast_async(strided, last);
  const auto gathered = group.all_gather_async(sum);
  if (detail::Stream* stream = detail::backend_of(home).stream()) {
    stream->enqueue([later = device_may_go_on.get_future().share()] { later.wait(); });
  }
  jobs_may_start.set_value();
  EXPECT_TRUE(detail::poll_for(std::chrono::seconds(20), [&] { return gathered.done(); }));
  device_may_go_on.set_value();
  EXPECT_TRUE(same(gathered.get(), full({50L * size}, size)));
  EXPECT_TRUE(same(strided, samples(last, {4, 5}).transpose(0, 1)));
}

RUN_ON_DEVICES(DeviceOrder);

}  // namespace
}  // namespace lockstep::test
