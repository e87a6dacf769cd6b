// Device names, and the registry that gives each device its Backend.
#include <charconv>
#include <ostream>
#include <string_view>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/gpu_loader.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/device.h>
#include <lockstep/array/memory.h>

namespace lockstep {

Device::Device(const std::string& name) {
  const std::size_t colon = name.find(':');
  const std::string_view kind = std::string_view(name).substr(0, colon);
  bool valid = kind == "cpu" || kind == "cuda";
  if (colon != std::string::npos) {
    const char* end = name.data() + name.size();
    const auto [stop, problem] = std::from_chars(name.data() + colon + 1, end, index_);
    valid = valid && problem == std::errc() && stop == end && index_ >= 0;
  }
  if (!valid) detail::fail("Device: '{}' is not one of cpu, cpu:N, cuda and cuda:N", name);
  kind_ = kind == "cpu" ? Kind::cpu : Kind::cuda;
}

std::string to_string(const Device& device) {
  const char* kind = device.kind() == Device::Kind::cpu ? "cpu" : "cuda";
  return device.index() < 0 ? kind : fmt::format("{}:{}", kind, device.index());
}

std::ostream& operator<<(std::ostream& out, const Device& device) {
  return out << to_string(device);
}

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

}  // namespace detail

namespace {
detail::Backend& backend_for(Device device) { return detail::backend_of(detail::resolve(device)); }
}  // namespace

void synchronize(Device device) { detail::wait(backend_for(device).record()); }

MemoryStats memory_stats(Device device) { return backend_for(device).allocator().stats(); }
void reset_peak_memory(Device device) { backend_for(device).allocator().reset_peak(); }
void empty_cache(Device device) { backend_for(device).allocator().empty_cache(); }

}  // namespace lockstep
