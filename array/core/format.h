// Lets fail() and fmt::format() print shapes, dtypes and devices.
#pragma once

#include <lockstep/array/device.h>
#include <lockstep/array/dtype.h>
#include <lockstep/array/shape.h>
#include <lockstep/base/fail.h>

namespace lockstep::detail {

struct FormatWithToString {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  auto format(const auto& value, fmt::format_context& context) const {
    // By hand, since GCC and Clang disagree on the symbol behind fmt::format_to.
    auto out = context.out();
    for (const char character : to_string(value)) *out++ = character;
    return out;
  }
};

}  // namespace lockstep::detail

template <>
struct fmt::formatter<lockstep::Shape> : lockstep::detail::FormatWithToString {};
template <>
struct fmt::formatter<lockstep::Dtype> : lockstep::detail::FormatWithToString {};
template <>
struct fmt::formatter<lockstep::Device> : lockstep::detail::FormatWithToString {};
