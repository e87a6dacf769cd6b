// The devices that the suites of several devices run on: cpu:N, unless LOCKSTEP_TEST_DEVICES says
// cuda.
#pragma once

#include <cstdlib>
#include <string>

#include <lockstep/array/device.h>
#include <lockstep/array/gpu.h>

namespace lockstep::test {

/// Tests use numbers 0 and 1. On a machine with one GPU, both are that GPU.
inline Device device(int number) {
  const char* chosen = std::getenv("LOCKSTEP_TEST_DEVICES");
  const std::string kind = chosen != nullptr ? chosen : "cpu";
  if (kind == "cuda" && cuda_device_count() == 1) number = 0;
  return kind + ":" + std::to_string(number);
}

}  // namespace lockstep::test

#define SKIP_WITHOUT_TWO_DEVICES()                                  \
  if (::lockstep::test::device(0) == ::lockstep::test::device(1)) { \
    GTEST_SKIP() << "this needs two GPUs";                          \
  }
