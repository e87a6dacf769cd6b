// The interface between arrays and devices: Backend, and launch() and dispatch(), which run
// kernels.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include <lockstep/array/array.h>
#include <lockstep/array/backend/allocator.h>
#include <lockstep/array/backend/op_kernels.h>
#include <lockstep/array/core/event.h>
#include <lockstep/array/core/residency.h>

namespace lockstep::detail {

/// A queue of calls that run in order, some time after they are enqueued.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void enqueue(std::function<void()>) = 0;
};

/// Times the kernels of a device that enqueues them itself.
class Profiler {
 public:
  virtual ~Profiler() = default;
  /// An event before the kernels that are enqueued next.
  virtual EventHandle begin() = 0;
  /// Ends those kernels, which work for `op` on arrays of `bytes` in all.
  virtual void end(std::string_view op, const EventHandle& begun, std::int64_t bytes) = 0;
};

/// The bytes of a kernel's argument, with a broadcast element counted once. 0 unless it is an
/// array.
template <class Argument>
std::int64_t distinct_bytes(const Argument& argument) {
  if constexpr (std::is_convertible_v<Argument, Array>) {
    const Array& array = argument;
    if (!array.defined()) return 0;
    auto bytes = static_cast<std::int64_t>(size_of(array.dtype()));
    for (int dim = 0; dim < array.dim(); ++dim)
      bytes *= array.stride(dim) != 0 ? array.size(dim) : 1;
    return bytes;
  } else {
    return 0;
  }
}

/// One device: its memory, its kernels, and the one order in which its work runs.
/// Any thread may call it. The arrays that it copies are contiguous and not empty.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual CachingAllocator& allocator() = 0;
  virtual const Kernels& kernels() const = 0;
  /// Only composites at first. A backend's constructor offers its own versions.
  OpKernels& op_kernels() { return op_kernels_; }
  /// Null if kernels are called on the launching thread, as for "cpu" and for CUDA's own launches.
  virtual Stream* stream() = 0;
  /// Null unless a profile was asked for.
  virtual Profiler* profiler() { return nullptr; }

  /// An event that is reached when all the work enqueued so far has run.
  virtual EventHandle record() = 0;
  /// Makes later work wait for an event of another device of this kind. It does not block.
  virtual void wait_for(const EventHandle&) = 0;

  /// Fills a new array of this device from "cpu". `host` may change as soon as this returns.
  virtual void upload(const Array& host, const Array& fresh) = 0;
  /// Copies to a new array on another device of this kind, in this device's stream order. The event
  /// is reached when the copy has arrived.
  virtual EventHandle send(const Array& source, const Array& fresh) = 0;

  // Staging through the host, outside the stream. Both block, and neither waits for later work.
  /// The array's values on "cpu", as they are at `ready`. It may be the very same memory.
  virtual Array borrow(const Array&, const EventHandle& ready) = 0;
  /// Writes back the host's changes to what borrow() returned.
  virtual void give_back(const Array& borrowed, const Array&) = 0;

 private:
  OpKernels op_kernels_;
};

// The registry of devices, in array/device.cpp.
/// Gives "cuda" its number. Refuses a device that this build or this machine lacks.
Device resolve(Device);
/// For a device that resolve() returned.
Backend& backend_of(Device);

/// Memory that bypasses the device's cache, where it would lie dead since no step asks for its
/// size.
Array empty_once(const Shape&, Dtype, Device);

/// The dtype policy: the dtype in which the kernels of `family` are given `values`.
Dtype kernel_dtype(OpFamily family, const Array& values);

/// Finds the one device that all the arrays of a launch are on.
class CommonDevice {
 public:
  explicit CommonDevice(std::string_view op) : op_(op) {}
  void include(const Array&);
  Device get() const { return device_.value_or(Device()); }

 private:
  std::string_view op_;
  std::optional<Device> device_;
};

/// Makes the array resident, and tells this thread's SideEffectLog, if it has one.
void note_read(const Array&);

/// The backend that the arrays among a kernel's arguments share. It notes a read of each Array, and
/// bumps the version of each Output.
template <class... Arguments>
Backend& prepare_launch(std::string_view op, const Arguments&... arguments) {
  CommonDevice device(op);
  const auto include = [&]<class Argument>(const Argument& argument) {
    if constexpr (std::is_convertible_v<Argument, Array>) {
      device.include(argument);
      if constexpr (!std::is_same_v<Output, Argument>) note_read(argument);
    }
  };
  const auto count_write = []<class Argument>(const Argument& argument) {
    if constexpr (std::is_same_v<Output, Argument>) {
      if (argument.defined()) argument.mark_changed();
    }
  };
  (include(arguments), ...);
  (count_write(arguments), ...);
  return backend_of(device.get());
}

/// Runs `kernel` in the stream order of its arrays' device. It is a primitive, as in
/// &Kernels::gemm, or a function of that device's own.
template <class Kernel, class... Arguments>
void launch(std::string_view op, Kernel kernel, const Arguments&... arguments) {
  const ResidencyScope in_use;
  Backend& backend = prepare_launch(op, arguments...);
  const auto call = [kernel, &backend](const Arguments&... given) {
    if constexpr (std::is_member_function_pointer_v<Kernel>) {
      (backend.kernels().*kernel)(given...);
    } else {
      static_cast<void>(backend);
      kernel(given...);
    }
  };
  if (Stream* stream = backend.stream()) {
    // The copies keep the arrays' memory alive until the kernel has run.
    return stream->enqueue([=] { call(arguments...); });
  }
  Profiler* const profiler = backend.profiler();
  const EventHandle begun = profiler != nullptr ? profiler->begin() : nullptr;
  call(arguments...);
  if (profiler != nullptr) profiler->end(op, begun, (distinct_bytes(arguments) + ...));
}

/// Calls an op kernel, as in &OpKernels::attention, on its arrays' device.
template <class Kernel, class... Arguments>
auto dispatch(const char* op, Kernel OpKernels::* kernel, const Arguments&... arguments) {
  const ResidencyScope in_use;
  return (prepare_launch(op, arguments...).op_kernels().*kernel)(op, arguments...);
}

/// A copy that is on its way to another device.
struct Transfer {
  /// Makes the destination's later work wait for the copy. Until then, that device is not held up.
  Array receive() const;

  Array copy;
  EventHandle arrival;
};

/// Starts a contiguous copy on another device. Only a copy to "cpu", or between devices of
/// different kinds, blocks this thread.
Transfer send(const Array& source, Device destination);

}  // namespace lockstep::detail
