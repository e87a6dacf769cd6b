#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/comm/group.h>

namespace lockstep {

/// Gradients of one dtype that travel together. Those of 16-bit parameters are float32 here.
struct GradientBucket {
  struct Slot {
    std::string name;  ///< The parameter's.
    Array gradient;    ///< A view of `flat`, in the parameter's shape.
  };

  std::size_t index = 0;  ///< Buckets leave in this order.
  Array flat;             ///< Every slot, with zeros in the gaps that align them.
  std::vector<Slot> slots;
};

/// Replaces a bucket's communication. The bucket holds this rank's share of the mean, and the hook
/// leaves in it the sum over the group, the same on every rank. It runs on the group's own thread,
/// beside backward, and may make the group's blocking calls.
using BucketHook = std::function<void(const GradientBucket&, const Group&)>;

}  // namespace lockstep
