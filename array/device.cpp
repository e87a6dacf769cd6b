#include <charconv>
#include <ostream>
#include <string_view>

#include <lockstep/array/core/format.h>
#include <lockstep/array/device.h>

namespace lockstep {

Device::Device(const char* name) : Device(std::string(name != nullptr ? name : "")) {}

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

}  // namespace lockstep
