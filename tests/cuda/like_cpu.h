// The CPU is the reference for every other device.
#pragma once

#include <functional>

#include "ops/close.h"
#include "support/devices.h"

namespace lockstep::test {

/// Whether `compute` gives on device(0) the dtypes and the values that it gives on "cpu".
inline testing::AssertionResult is_like_cpu(const std::function<Tensors(Device)>& compute,
                                            double tolerance = 0) {
  const Tensors expected = compute(Device());
  const Tensors actual = compute(device(0));
  for (std::size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    if (actual[i].device() != device(0) || actual[i].dtype() != expected[i].dtype()) {
      return testing::AssertionFailure() << "tensor " << i << " is " << to_string(actual[i].dtype())
                                         << " on " << actual[i].device();
    }
  }
  return are_close(actual, expected, tolerance);
}

}  // namespace lockstep::test
