#pragma once

#include <openssl/err.h>

#include <array>

#include <lockstep/base/fail.h>

namespace lockstep::detail {

/// OpenSSL's calls fail by returning 0, a negative number or null.
inline void check_openssl(const char* purpose, bool succeeded) {
  if (succeeded) return;
  std::array<char, 256> reason{};
  ERR_error_string_n(ERR_get_error(), reason.data(), reason.size());
  fail("OpenSSL could not {}: {}", purpose, reason.data());
}

}  // namespace lockstep::detail
