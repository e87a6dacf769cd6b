// What a rank tells `lockstep run` about a failure, so that the launcher need not read prose.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep::detail::watchdog {

struct Failure {
  /// The numbers are written to files and sent between machines, so they never change.
  enum class Kind : std::uint8_t {
    error = 0,          ///< The program reported it, and is about to end.
    died = 1,           ///< The process ended without running its exit handlers.
    left = 2,           ///< It left while others still had collectives to make.
    frozen = 3,         ///< It shows no sign of life.
    stalled = 4,        ///< It is alive, but holds up the others past the timeout.
    uncaught = 5,       ///< An exception is ending the process.
    uncaught_echo = 6,  ///< The same, for a GroupError, which may follow from another's failure.
  };
  static constexpr int no_rank = -1;

  int rank = no_rank;  ///< The one at fault.
  Kind kind = Kind::error;
  std::string text;
};

}  // namespace lockstep::detail::watchdog
