#include <sys/file.h>
#include <unistd.h>

#include <csignal>
#include <memory>

#include <lockstep/base/polling.h>
#include <lockstep/comm/control/job_folder.h>
#include <lockstep/comm/watchdog/slow_unwinding.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds time_to_print_stack{0.2};
constexpr Seconds time_to_reach_a_collective{10};
constexpr Seconds time_to_save{60};

Descriptor shared_lock_on(const std::filesystem::path& path) {
  Descriptor file = control::touch(path);
  flock(file.number(), LOCK_SH);
  return file;
}

}  // namespace

// The launcher takes the unwinding for an emergency save, so it holds the same locks.
void allow_slow_unwinding(int rank, int signal_at_fault, std::function<bool()> has_got_an_error) {
  const auto job = control::JobFolder::from_environment();
  const auto holding =
      std::make_shared<Descriptor>(job ? shared_lock_on(job->holding()) : Descriptor());
  set_wait_to_unwind([=, has_got_an_error = std::move(has_got_an_error)](const Failure& failure) {
    Descriptor saving;
    if (failure.rank == rank) {
      kill(getpid(), signal_at_fault);
      std::this_thread::sleep_for(time_to_print_stack);
      flock(holding->number(), LOCK_UN);  // A stuck rank will not unwind, so nobody need wait.
    } else if (job) {
      saving = shared_lock_on(job->saving());
    }
    if (poll_for(time_to_reach_a_collective, has_got_an_error))
      std::this_thread::sleep_for(time_to_save);
  });
}

}  // namespace lockstep::detail::watchdog
