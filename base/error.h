#pragma once

#include <stdexcept>

namespace lockstep {

/// Every failure that the library reports.
struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace lockstep
