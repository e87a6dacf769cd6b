#pragma once

#include <concepts>
#include <iosfwd>
#include <string>

namespace lockstep {

/// Where an array lives and its kernels run. "cpu" computes on the calling thread.
/// "cpu:N" and "cuda:N" each have a stream and memory: their ops return before they have run.
class Device {
 public:
  enum class Kind { cpu, cuda };

  Device() = default;
  /// A template, so that the 0 in `arange(-3, 0)` is not taken for a null name.
  template <std::convertible_to<const char*> Name>
  Device(const Name& name) : Device(text_of(name)) {}
  Device(const std::string& name);

  Kind kind() const { return kind_; }
  /// The number after the colon, or -1 where there is none.
  int index() const { return index_; }
  bool operator==(const Device&) const = default;

 private:
  static std::string text_of(const char* name) { return name != nullptr ? name : ""; }

  Kind kind_ = Kind::cpu;
  int index_ = -1;
};

/// Waits for all of a device's work. Reading values does that by itself; timing and data() do not.
void synchronize(Device);

std::string to_string(const Device&);
std::ostream& operator<<(std::ostream&, const Device&);

}  // namespace lockstep
