#include <lockstep/array/backend.h>
#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/fail.h>
#include <lockstep/array/memory.h>

namespace lockstep {
namespace detail {

Backend& backend_of(Device device) {
  if (device != Device()) fail("Device: '{}' is not available; this build has only 'cpu'", device);
  return cpu::host_backend();
}

void CommonDevice::include(const Array& array) {
  if (!array.defined()) return;
  const Device device = array.device();
  if (device_ && *device_ != device) {
    fail("{}: one operand is on {} and another on {}", op_, *device_, device);
  }
  device_ = device;
}

}  // namespace detail

MemoryStats memory_stats(Device device) { return detail::backend_of(device).allocator().stats(); }
void reset_peak_memory(Device device) { detail::backend_of(device).allocator().reset_peak(); }
void empty_cache(Device device) { detail::backend_of(device).allocator().empty_cache(); }

}  // namespace lockstep
