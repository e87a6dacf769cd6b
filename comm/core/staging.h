// Staging: bringing an array into host memory, where MPI can work on it, and back.
#pragma once

#include <lockstep/array/array.h>
#include <lockstep/array/core/event.h>

namespace lockstep::detail {

/// An array, and the point in its device's work at which it has its values.
struct Payload {
  Array array;
  EventHandle ready;
};

/// Records an event after all the work that has been enqueued on the array's device.
EventHandle record_beside(const Array&);

/// Fills a new, contiguous array on any device.
void fill_from_host(const Array& fresh, const Array& host);

/// A payload's values on "cpu", contiguous. For "cpu" and "cpu:N" they are the array's own memory
/// wherever that is contiguous. It reads without waiting for the device's later work.
class HostCopy {
 public:
  explicit HostCopy(const Payload&);  ///< Blocks until the payload is ready.

  const Array& values() const { return packed_; }
  /// Copies values() back into the payload's array, and blocks until they are there.
  void write_back() const;

 private:
  Array array_;
  Array borrowed_;  ///< The memory from the first element to the last, gaps included.
  Array view_;      ///< The elements themselves, in `borrowed_`.
  Array packed_;
};

}  // namespace lockstep::detail
