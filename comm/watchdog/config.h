#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/secret.h>

namespace lockstep::detail::watchdog {

inline constexpr double never = std::numeric_limits<double>::infinity();

/// The watchdog's timeouts, in seconds.
struct Limits {
  double wait = 600;    ///< For a rank that is alive but late.
  double silence = 20;  ///< For a rank whose heartbeats have stopped.

  static Limits from_environment() {
    const auto read = [](const char* name, double usual) {
      const double seconds = environment_number(name).value_or(usual);
      return seconds > 0 ? seconds : never;
    };
    return {read("LOCKSTEP_TIMEOUT", Limits().wait),
            read("LOCKSTEP_HEARTBEAT_TIMEOUT", Limits().silence)};
  }

  double heartbeat_period() const { return std::clamp(std::min(wait, silence) / 4, 0.05, 0.5); }
  /// How long a wait lasts before the first warning.
  double long_wait() const { return std::clamp(wait / 3, 0.5, 30.0); }
};

/// What rank 0 decides for the whole job. It is trivially copyable, so that it can be broadcast.
struct JobConfig {
  std::uint64_t job = 0;
  control::Secret secret;
  Limits limits;
  int size = 1;
  control::Secret local_key = {};  ///< What a rank shows to its relays. It opens nothing else.
};

}  // namespace lockstep::detail::watchdog
