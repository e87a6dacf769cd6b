// The 16-bit floating-point types. They only store: arithmetic on them is done in float.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include <lockstep/array/core/host_device.h>

namespace lockstep::detail {

/// bfloat16: the upper 16 bits of a float, rounded to nearest even.
class BFloat16 {
 public:
  BFloat16() = default;
  ANY_DEVICE explicit BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t to_nearest_even = 0x7fff + ((wide >> 16) & 1);
    bits_ = std::isnan(value) ? 0x7fc0 : static_cast<std::uint16_t>((wide + to_nearest_even) >> 16);
  }
  ANY_DEVICE operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16); }

 private:
  std::uint16_t bits_;
};

/// IEEE 754 binary16.
class Float16 {
 public:
  Float16() = default;
  ANY_DEVICE explicit Float16(float value)
      : bits_(static_cast<std::uint16_t>((std::signbit(value) ? sign_bit : 0) |
                                         encode(std::fabs(value)))) {}
  ANY_DEVICE operator float() const {
    const float magnitude = decode(bits_ & ~sign_bit);
    return (bits_ & sign_bit) != 0 ? -magnitude : magnitude;
  }

 private:
  static constexpr std::uint32_t sign_bit = 0x8000;
  static constexpr std::uint32_t infinity = 0x7c00;
  static constexpr std::uint32_t smallest_normal = 0x0400;
  static constexpr std::uint32_t dropped_bits = 13;
  static constexpr std::uint32_t bias_difference = (127 - 15) << 23;

  ANY_DEVICE static std::uint32_t encode(float magnitude) {
    if (std::isnan(magnitude)) return infinity | 0x200;
    if (magnitude >= 65520.0F) return infinity;
    if (magnitude < 0x1p-14F) return static_cast<std::uint32_t>(std::rint(magnitude * 0x1p24F));
    const std::uint32_t wide = std::bit_cast<std::uint32_t>(magnitude) - bias_difference;
    const std::uint32_t to_nearest_even = 0xfff + ((wide >> dropped_bits) & 1);
    return (wide + to_nearest_even) >> dropped_bits;
  }

  ANY_DEVICE static float decode(std::uint32_t bits) {
    if (bits >= infinity) return bits == infinity ? INFINITY : NAN;
    if (bits < smallest_normal) return static_cast<float>(bits) * 0x1p-24F;
    return std::bit_cast<float>((bits << dropped_bits) + bias_difference);
  }

  std::uint16_t bits_;
};

}  // namespace lockstep::detail
