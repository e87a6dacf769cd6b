// The fixture of the suites that run on "cpu" and on devices alike.
#pragma once

#include <chrono>
#include <thread>

#include <lockstep/array/backend/backend.h>
#include <lockstep/comm/core/group_state.h>

#include "comm/layouts.h"
#include "support/devices.h"

namespace lockstep::test {

inline Device device_for_each(int rank) { return device(rank % 2); }

/// With two ranks on GPUs, NCCL carries the first two, and the others are staged.
inline const std::array device_layouts{
    Layout{"Shared", [](int) { return 0; }, true, device_for_each},
    Layout{"Mpi", [](int) { return 0; }, false, device_for_each},
    Layout{"OneDevice", [](int) { return 0; }, true, [](int) { return device(0); }},
    Layout{"HostAndDevice", [](int rank) { return rank / 2; }, true,
           [](int rank) { return rank == 0 ? Device() : device(1); }},
};

/// A copy that work still queued on the device will fill, so a reader must wait for it.
inline Array queued_on(Device where, const Array& values) {
  if (where == Device()) return values;
  const Array arrived = values.to(where);
  if (detail::Stream* stream = detail::backend_of(where).stream()) {
    stream->enqueue([] { std::this_thread::sleep_for(std::chrono::microseconds(200)); });
  }
  return arrived.clone();
}

/// Whether the group knows the array to lie in its shared memory.
inline bool is_shared_in(const Group& group, const Array& array) {
  return detail::GroupAccess::state(group).host->placement_digest(
             std::array{detail::Segment{array}}) != 0;
}

/// Its arrays are on the device that the layout gives this rank.
class Conformance : public InEveryLayout {
 public:
  Array tabulate(const Shape& shape, Dtype dtype,
                 const std::function<double(std::int64_t)>& value_at) const {
    return queued_on(home, test::tabulate(shape, dtype, value_at));
  }
  Array samples(int owner, const Shape& shape, Dtype dtype = Dtype::float32) const {
    return queued_on(home, test::samples(owner, shape, dtype));
  }
  Array full(const Shape& shape, double value, Dtype dtype = Dtype::float32) const {
    return queued_on(home, Array::full(shape, value, dtype));
  }
  Array empty(const Shape& shape, Dtype dtype = Dtype::float32) const {
    return Array::empty(shape, dtype, home);
  }

  static testing::AssertionResult same(const Array& actual, const Array& expected) {
    if (actual.device() == expected.device()) return test::same(actual, expected);
    return testing::AssertionFailure() << "on " << actual.device() << ", not " << expected.device();
  }

  const Device home = GetParam().device_of(rank);
};

}  // namespace lockstep::test

#define RUN_ON_DEVICES(Suite)                                                   \
  INSTANTIATE_TEST_SUITE_P(CommOnDevices, Suite,                                \
                           testing::ValuesIn(::lockstep::test::device_layouts), \
                           testing::PrintToStringParamName())
