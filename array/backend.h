// The seam between arrays and devices. All work reaches a device through launch().
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include <lockstep/array/allocator.h>
#include <lockstep/array/kernels.h>

namespace lockstep::detail {

/// A queue of work that runs in order, some time after it is enqueued.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void enqueue(std::function<void()>) = 0;
};

/// One device: its memory, its kernels, and when they run.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual CachingAllocator& allocator() = 0;
  virtual const Kernels& kernels() const = 0;
  /// Null where kernels are called on the launching thread.
  virtual Stream* stream() = 0;
};

/// Refuses a device that this build or this machine lacks.
Backend& backend_of(Device);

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

/// Runs a kernel on the device of its arrays, and counts a write to each Output.
template <class... Parameters, class... Arguments>
void launch(std::string_view op, void (Kernels::*kernel)(Parameters...) const,
            const Arguments&... arguments) {
  CommonDevice device(op);
  const auto include = [&]<class Argument>(const Argument& argument) {
    if constexpr (std::is_base_of_v<Array, Argument>) device.include(argument);
  };
  const auto count_write = []<class Argument>(const Argument& argument) {
    if constexpr (std::is_same_v<Output, Argument>) {
      if (argument.defined()) argument.mark_changed();
    }
  };
  (include(arguments), ...);
  (count_write(arguments), ...);

  Backend& backend = backend_of(device.get());
  const Kernels* kernels = &backend.kernels();
  if (Stream* stream = backend.stream()) {
    // The copies keep the arrays' memory alive until the kernel has run.
    stream->enqueue([=] { (kernels->*kernel)(arguments...); });
  } else {
    (kernels->*kernel)(arguments...);
  }
}

}  // namespace lockstep::detail
