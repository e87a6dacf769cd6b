#pragma once

#include <stdexcept>

namespace lockstep::train {

/// Asks the whole job to save and stop, as SIGUSR1 and SIGTERM do while a SavedState has a folder.
/// Any thread of any rank may call it, and so may a signal handler.
void request_stop() noexcept;

/// What Run throws, on every rank, once it has saved the state in answer to a request to stop.
struct Stopped : std::runtime_error {
  using std::runtime_error::runtime_error;
  static constexpr int exit_code = 75;  ///< EX_TEMPFAIL: try again later.
};

}  // namespace lockstep::train
