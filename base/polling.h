// The library waits for other processes by polling, never by blocking, so every wait can be
// aborted.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace lockstep::detail {

using Seconds = std::chrono::duration<double>;

class Stopwatch {
 public:
  Seconds elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

inline constexpr Seconds usual_sleep{400e-6};

/// Backs off between two polls. An urgent wait spins and then yields, for its first 10 ms. After
/// that a sleep adds little to the wait, and the straggler may need this very core.
inline void pause_between_polls(Seconds waited, bool urgent, Seconds longest_sleep = usual_sleep) {
  using namespace std::chrono_literals;
  if (urgent && waited < 3us) return;  // Even a yield would take longer than most of these.
  if ((urgent || longest_sleep == 0s) && waited < 10ms) {
    std::this_thread::yield();
  } else {
    // Each waking takes the core from a thread that computes, so the sleeps double.
    const Seconds longest = waited < 10ms ? longest_sleep : usual_sleep;
    std::this_thread::sleep_for(waited < 200ms ? std::min(std::max<Seconds>(waited, 50us), longest)
                                               : 1ms);
  }
}

/// Whether `ready()` came true within `limit`.
template <class Ready>
bool poll_for(Seconds limit, const Ready& ready) {
  const Stopwatch stopwatch;
  while (!ready()) {
    if (stopwatch.elapsed() > limit) return false;
    pause_between_polls(stopwatch.elapsed(), /*urgent=*/false);
  }
  return true;
}

}  // namespace lockstep::detail
