#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace lockstep {

/// Why a job cannot go on.
struct JobFailure {
  /// The numbers are written to files and sent between machines, so they never change.
  enum class Kind : std::uint8_t {
    error = 0,          ///< The program reported an error, and is about to end.
    died = 1,           ///< The process ended without running its exit handlers.
    left = 2,           ///< The rank left while others still had collectives to make.
    frozen = 3,         ///< Its heartbeats have stopped.
    stalled = 4,        ///< It is alive, but has held up the others past the timeout.
    uncaught = 5,       ///< An uncaught exception is ending the process.
    uncaught_echo = 6,  ///< The same, for a GroupError, which another rank may have caused.
  };
  static constexpr int no_rank = -1;

  int rank = no_rank;  ///< The rank at fault.
  Kind kind = Kind::error;
  std::string text;
};

/// Replaces what this process does when the watchdog gives up the job. By default it gets 1.5 s to
/// unwind, and is then ended with status 1. With a handler, the library never ends the process or
/// changes its status. An empty function restores the default.
///
/// The handler is called at most once, on a thread of its own, when every collective already throws
/// the failure as a GroupError. A process that exits meanwhile waits up to 1.5 s for it.
void set_failure_handler(std::function<void(const JobFailure&)> handler);

}  // namespace lockstep
