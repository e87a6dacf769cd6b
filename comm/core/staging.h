// Bringing an array to where a backend can work on it, and back.
#pragma once

#include <lockstep/array/array.h>
#include <lockstep/array/core/event.h>

namespace lockstep::detail {

/// An array, and the point in its device's work at which it has its values.
struct Payload {
  Array array;
  EventHandle ready;
};

/// The point after all the work that has been enqueued on the array's device.
EventHandle record_beside(const Array&);

/// Fills a new, contiguous array on any device.
void fill_from_host(const Array& fresh, const Array& host);

/// A payload's values on "cpu", contiguous. For "cpu" and "cpu:N" they are the array's own memory
/// wherever that is contiguous. It reads without waiting for the device's later work.
class HostCopy {
 public:
  explicit HostCopy(const Payload&);  ///< Blocks until the payload is ready.

  const Array& values() const { return packed_; }
  /// Gives the array the values as they are now. They are there when this returns.
  void write_back() const;

 private:
  Array array_;
  Array borrowed_;  ///< All from the first element to the last, gaps included.
  Array view_;      ///< The elements themselves, in `borrowed_`.
  Array packed_;
};

/// A payload's values on its own device, contiguous and of some dtype, for work on another stream.
/// Unless the array is so already, this takes kernels, which follow all the device's work so far.
class DeviceCopy {
 public:
  DeviceCopy(const Payload&, Dtype);

  const Array& values() const { return packed_.array; }
  const EventHandle& ready() const { return packed_.ready; }
  /// As HostCopy's, once the other stream is done.
  void write_back() const;

 private:
  Array array_;
  Payload packed_;
};

}  // namespace lockstep::detail
