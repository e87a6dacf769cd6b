// How the library words its errors: first the op or the file, then the values at fault.
#pragma once

#include <fmt/core.h>

#include <lockstep/array/device.h>
#include <lockstep/array/dtype.h>
#include <lockstep/array/error.h>
#include <lockstep/array/shape.h>

namespace lockstep::detail {

template <class Failure = Error, class... Values>
[[noreturn, gnu::cold]] void fail(fmt::format_string<const Values&...> message,
                                  const Values&... values) {
  throw Failure(fmt::format(message, values...));
}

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
