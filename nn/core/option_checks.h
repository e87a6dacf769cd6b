#pragma once

#include <limits>

#include <lockstep/base/fail.h>

namespace lockstep::detail {

/// For an option of an optimizer or a schedule.
inline void require_range(const char* op, const char* name, double value,
                          double limit = std::numeric_limits<double>::infinity()) {
  if (value >= 0 && value < limit) return;
  fail("{}: {} must be at least 0 and below {}, not {}", op, name, limit, value);
}

}  // namespace lockstep::detail
