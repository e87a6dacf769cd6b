#pragma once

#include <cstdint>

#include <lockstep/comm/control/secret.h>
#include <lockstep/comm/watchdog/limits.h>

namespace lockstep::detail::watchdog {

/// What rank 0 lays down for a job. It is plain bytes, so it can be sent.
struct JobConfig {
  std::uint64_t job = 0;
  Secret secret;
  Limits limits;
  int size = 1;
};

}  // namespace lockstep::detail::watchdog
