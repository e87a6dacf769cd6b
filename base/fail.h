// How the library words its errors: first the op or the file, then the values at fault.
#pragma once

#include <fmt/core.h>

#include <lockstep/base/error.h>

namespace lockstep::detail {

template <class Failure = Error, class... Values>
[[noreturn, gnu::cold]] void fail(fmt::format_string<const Values&...> message,
                                  const Values&... values) {
  throw Failure(fmt::format(message, values...));
}

}  // namespace lockstep::detail
