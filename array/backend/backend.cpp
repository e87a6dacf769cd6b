#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/gpu_loader.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/side_effect_log.h>
#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/memory.h>

namespace lockstep {
namespace detail {

Device resolve(Device device) {
  if (device.kind() == Device::Kind::cuda) return cuda::resolve_gpu(device);
  if (device.index() >= cpu::most_devices) {
    fail("Device: there is no '{}'; the last is cpu:{}", device, cpu::most_devices - 1);
  }
  return device;
}

Backend& backend_of(Device device) {
  if (device.kind() == Device::Kind::cuda) return cuda::gpu_backend(device.index());
  return device.index() < 0 ? cpu::host_backend() : cpu::device_backend(device.index());
}

void note_read(const Array& array) {
  SideEffectLog* log = SideEffectLog::current();
  if (log != nullptr && array.defined()) log->before_read(array);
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

namespace {
detail::Backend& backend_for(Device device) { return detail::backend_of(detail::resolve(device)); }
}  // namespace

void synchronize(Device device) { detail::wait(backend_for(device).record()); }

MemoryStats memory_stats(Device device) { return backend_for(device).allocator().stats(); }
void reset_peak_memory(Device device) { backend_for(device).allocator().reset_peak(); }
void empty_cache(Device device) { backend_for(device).allocator().empty_cache(); }

}  // namespace lockstep
