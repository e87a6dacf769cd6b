#include <sys/file.h>
#include <unistd.h>

#include <csignal>
#include <memory>

#include <lockstep/comm/control/job_folder.h>
#include <lockstep/comm/watchdog/slow_unwinding.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds time_to_print_stack{0.2};

Descriptor shared_lock_on(const std::filesystem::path& path) {
  Descriptor file = control::touch(path);
  flock(file.number(), LOCK_SH);
  return file;
}

}  // namespace

// The launcher takes the unwinding for an emergency save, so it holds the same locks.
void allow_slow_unwinding(int rank, Seconds limit, int signal_at_fault) {
  const auto job = control::JobFolder::from_environment();
  const auto holding =
      std::make_shared<Descriptor>(job ? shared_lock_on(job->holding()) : Descriptor());
  set_wait_to_unwind([=](const Failure& failure) {
    Descriptor saving;
    if (failure.rank == rank) {
      kill(getpid(), signal_at_fault);
      std::this_thread::sleep_for(time_to_print_stack);
      flock(holding->number(), LOCK_UN);  // A stuck rank will not unwind, so nobody need wait.
    } else if (job) {
      saving = shared_lock_on(job->saving());
    }
    std::this_thread::sleep_for(limit);
  });
}

}  // namespace lockstep::detail::watchdog
