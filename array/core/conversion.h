// How one value changes its dtype, on every device.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <lockstep/array/core/host_device.h>

namespace lockstep::detail {

template <class To, class From>
ANY_DEVICE To convert_value(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (!std::is_arithmetic_v<From>) {
    return convert_value<To>(static_cast<float>(value));
  } else if constexpr (!std::is_arithmetic_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && !std::is_floating_point_v<To> &&
                       !std::is_same_v<To, bool>) {
    // C++ leaves NaN and values out of range undefined.
    const bool fits = std::abs(value) < From(0x1p63);
    return static_cast<To>(fits ? static_cast<std::int64_t>(value)
                                : std::numeric_limits<std::int64_t>::min());
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace lockstep::detail
