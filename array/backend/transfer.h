// Moving arrays between devices.
#pragma once

#include <lockstep/array/array.h>
#include <lockstep/array/core/event.h>

namespace lockstep::detail {

/// A copy that is on its way to another device.
struct Parcel {
  /// Has the destination's later work wait for the copy. Until then, that device is not held up.
  Array receive() const;

  Array copy;
  EventHandle arrival;
};

/// Starts a contiguous copy on another device. Only a copy to "cpu", or between devices of
/// different kinds, blocks this thread.
Parcel send(const Array& source, Device destination);

}  // namespace lockstep::detail
