#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

namespace lockstep {

enum class Dtype { boolean, uint8, int32, int64, float16, bfloat16, float32, float64 };

std::string to_string(Dtype);

constexpr bool is_floating(Dtype dtype) { return dtype >= Dtype::float16; }

/// Bytes for one element.
constexpr std::size_t size_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::boolean:
    case Dtype::uint8:
      return 1;
    case Dtype::float16:
    case Dtype::bfloat16:
      return 2;
    case Dtype::int32:
    case Dtype::float32:
      return 4;
    default:
      return 8;
  }
}

/// The narrowest dtype that carries the values of T: for float, float32; for short, int32.
template <class T>
  requires std::is_arithmetic_v<T>
constexpr Dtype dtype_of() {
  if (std::is_same_v<T, bool>) return Dtype::boolean;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? Dtype::float32 : Dtype::float64;
  if (sizeof(T) == 1 && std::is_unsigned_v<T>) return Dtype::uint8;
  if (sizeof(T) < 4 || (sizeof(T) == 4 && std::is_signed_v<T>)) return Dtype::int32;
  return Dtype::int64;
}

}  // namespace lockstep
