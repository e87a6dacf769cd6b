#pragma once

#include <vector>

namespace lockstep::detail {

/// While it lives, SIGUSR1 and SIGTERM call request_stop(). A signal that the program already
/// handles or ignores is left as it is.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  ~StopSignals();

 private:
  std::vector<int> caught_;
};

/// Whether request_stop() has been called in this process since the last call.
bool take_stop_request();

}  // namespace lockstep::detail
