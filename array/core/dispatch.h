// From a Dtype at run time to a C++ type at compile time, and conversions between those types:
//
//   for_dtype(array.dtype(), [&]<class T>() { use(array.data<T>()); });
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <lockstep/array/core/half.h>
#include <lockstep/array/core/host_device.h>
#include <lockstep/array/dtype.h>

namespace lockstep::detail {

template <class Body>
constexpr decltype(auto) for_dtype(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::boolean:
      return body.template operator()<bool>();
    case Dtype::uint8:
      return body.template operator()<std::uint8_t>();
    case Dtype::int32:
      return body.template operator()<std::int32_t>();
    case Dtype::int64:
      return body.template operator()<std::int64_t>();
    case Dtype::float16:
      return body.template operator()<Float16>();
    case Dtype::bfloat16:
      return body.template operator()<BFloat16>();
    case Dtype::float32:
      return body.template operator()<float>();
    default:
      return body.template operator()<double>();
  }
}

/// The dtype in which arithmetic on `dtype` is done: int64, float32 or float64.
constexpr Dtype compute_dtype(Dtype dtype) {
  if (!is_floating(dtype)) return Dtype::int64;
  return dtype == Dtype::float64 ? dtype : Dtype::float32;
}

/// The same for the C++ type of an element.
template <class T>
using ComputeType =
    std::conditional_t<std::is_integral_v<T>, std::int64_t,
                       std::conditional_t<std::is_same_v<T, double>, double, float>>;

/// For float32 and float64 alone.
template <class Body>
decltype(auto) for_real(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float32) return body.template operator()<float>();
  return body.template operator()<double>();
}

/// For the results of compute_dtype() alone.
template <class Body>
decltype(auto) for_compute_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::int64) return body.template operator()<std::int64_t>();
  return for_real(dtype, body);
}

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
