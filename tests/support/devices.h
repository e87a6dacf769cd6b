// The devices that the suites of several devices run on: cpu:N, unless LOCKSTEP_TEST_DEVICES says
// cuda.
#pragma once

#include <cstdlib>
#include <string>

#include <lockstep/array/device.h>

namespace lockstep::test {

/// Tests use numbers 0 and 1.
inline Device device(int number) {
  const char* kind = std::getenv("LOCKSTEP_TEST_DEVICES");
  return std::string(kind != nullptr ? kind : "cpu") + ":" + std::to_string(number);
}

}  // namespace lockstep::test
