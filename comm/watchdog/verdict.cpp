#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/base/polling.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {
namespace {

/// It is short, since mpirun takes up to two seconds more to end the other ranks.
constexpr Seconds time_to_unwind{1.4};
constexpr Seconds time_to_flush{0.1};

using FailureHandler = std::function<void(const Failure&)>;

struct VerdictState {
  std::mutex mutex;
  FailureHandler handler;  ///< Empty for the default policy.
  FailureHandler wait_to_unwind = [](const Failure&) {
    std::this_thread::sleep_for(time_to_unwind);
  };
  bool is_claimed = false;

  std::mutex final_mutex;  ///< Guards the next, and is held while they run.
  std::vector<const FinalAction*> final_actions;

  // These two are written once, before `stands` is set.
  Failure failure;
  bool has_own_handler = false;
  std::atomic<bool> stands = false;
  std::atomic<bool> handler_has_returned = false;
};

VerdictState& verdict_state() {
  static Immortal<VerdictState> instance;
  return instance.value;
}

/// The default policy, and the only place where the library ends a process.
[[noreturn]] void end_process() {
  FinalAction::run_all();
  // The flush has a thread of its own, since a stream may be locked for good, or its pipe full.
  const auto is_flushed = std::make_shared<std::atomic<bool>>(false);
  std::thread([is_flushed] {
    std::fflush(nullptr);
    *is_flushed = true;
  }).detach();
  poll_for(time_to_flush, [&] { return is_flushed->load(); });
  _exit(EXIT_FAILURE);
}

void run_policy(const FailureHandler& handler) {
  VerdictState& state = verdict_state();
  if (!handler) {
    state.wait_to_unwind(state.failure);
    end_process();
  }
  poll_for(time_to_unwind, [&] { return state.stands.load(); });
  try {
    handler(state.failure);
  } catch (const std::exception& error) {
    warn(fmt::format("the failure handler has thrown: {}", error.what()));
  }
  state.handler_has_returned = true;
}

void give_verdict(const Failure& failure, bool is_own_finding) {
  VerdictState& state = verdict_state();
  std::unique_lock lock(state.mutex);
  if (std::exchange(state.is_claimed, true)) return;
  state.failure = failure;
  state.has_own_handler = state.handler != nullptr;
  // The policy starts first, since printing may block for ever on a full pipe.
  std::thread(run_policy, std::exchange(state.handler, nullptr)).detach();
  lock.unlock();
  if (is_own_finding) {
    control::record_first_cause(failure);
    std::fputs(fmt::format("lockstep: {}\n", failure.text).c_str(), stderr);
  }
  state.stands = true;
}

}  // namespace

FinalAction::FinalAction(std::function<void()> action) : action_(std::move(action)) {
  const std::scoped_lock lock(verdict_state().final_mutex);
  verdict_state().final_actions.push_back(this);
}

FinalAction::~FinalAction() {
  const std::scoped_lock lock(verdict_state().final_mutex);
  std::erase(verdict_state().final_actions, this);
}

void FinalAction::run_all() {
  const std::scoped_lock lock(verdict_state().final_mutex);
  for (const FinalAction* each : verdict_state().final_actions) each->action_();
}

void accept_verdict(const Failure& failure) { give_verdict(failure, /*is_own_finding=*/false); }

void pronounce_verdict(const Failure& failure) { give_verdict(failure, /*is_own_finding=*/true); }

const Failure* standing_verdict() {
  return verdict_state().stands ? &verdict_state().failure : nullptr;
}

void set_wait_to_unwind(std::function<void(const Failure&)> wait) {
  VerdictState& state = verdict_state();
  const std::scoped_lock lock(state.mutex);
  if (!state.is_claimed) state.wait_to_unwind = std::move(wait);
}

void apply_verdict_at_exit(int status) {
  VerdictState& state = verdict_state();
  if (!state.stands) return;
  if (state.has_own_handler) {
    poll_for(time_to_unwind, [&] { return state.handler_has_returned.load(); });
  } else if (status == 0) {
    std::fflush(nullptr);  // The policy's own thread ends the process if this blocks.
    end_process();
  }
}

}  // namespace lockstep::detail::watchdog

void lockstep::set_failure_handler(std::function<void(const JobFailure&)> handler) {
  auto& state = detail::watchdog::verdict_state();
  const std::scoped_lock lock(state.mutex);
  state.handler.swap(handler);
}
