#include <atomic>
#include <csignal>

#include <lockstep/train/state/stop.h>
#include <lockstep/train/state/stop_signals.h>

namespace lockstep {
namespace {

std::atomic<bool> stop_was_requested = false;
static_assert(decltype(stop_was_requested)::is_always_lock_free, "A signal handler sets it.");

}  // namespace

void train::request_stop() noexcept { stop_was_requested = true; }

namespace detail {

StopSignals::StopSignals() {
  for (const int number : {SIGUSR1, SIGTERM}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = [](int /*number*/) { train::request_stop(); };
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
    caught_.push_back(number);
  }
}

StopSignals::~StopSignals() {
  for (const int number : caught_) std::signal(number, SIG_DFL);
}

bool take_stop_request() { return stop_was_requested.exchange(false); }

}  // namespace detail
}  // namespace lockstep
