#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <optional>

#include <lockstep/base/polling.h>
#include <lockstep/launcher/run/system/guard.h>
#include <lockstep/launcher/run/system/processes.h>

namespace lockstep::launcher {
namespace {

using detail::Descriptor;

sigset_t block_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGQUIT, SIGTSTP, SIGCHLD, SIGPIPE}) {
    sigaddset(&signals, number);
  }
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // As nohup leaves it.
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, no exit code could be learned.
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

/// Otherwise a descriptor of ours would take the number of a closed one, and get its output.
void open_standard_streams() {
  for (int number = 0; number <= STDERR_FILENO; ++number) {
    if (fcntl(number, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

[[noreturn]] void be_the_worker(const Scratch& scratch, const Descriptor& signals,
                                const std::function<int(const Descriptor&)>& work) {
  setsid();
  prctl(PR_SET_NAME, "launch-worker");  // So that `pkill -KILL lockstep` leaves one to clean up.
  int code = 1;
  try {
    adopt_orphans();
    scratch.create();
    code = work(signals);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lockstep: %s\n", error.what());
  }
  kill_descendants();
  scratch.remove();
  _exit(code);  // Other threads may be blocked in a write or a name lookup.
}

class Guard {
 public:
  Guard(pid_t worker, Descriptor to_worker) : worker_(worker), to_worker_(std::move(to_worker)) {}

  /// Returns the worker's status.
  int watch(const sigset_t& signals) {
    while (true) {
      const int number = sigwaitinfo(&signals, nullptr);
      if (number == SIGCHLD) {
        if (const auto status = reap()) return *status;
      } else if (number == SIGTSTP) {
        suspend();
      } else if (number > 0 && number != SIGPIPE) {
        pass_on(number);
      }
    }
  }

  /// The signal on which the job was given up, or 0.
  int fatal_signal() const { return fatal_signal_; }

 private:
  /// As the first process of a container, this one gets all its orphans too.
  std::optional<int> reap() const {
    int status = 0;
    for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (child == worker_) return status;
    }
    return std::nullopt;
  }

  void suspend() const {
    // The worker runs on, since it has to clean up if this process is killed meanwhile.
    for (const pid_t process : descendants_of(worker_)) kill(process, SIGSTOP);
    raise(SIGSTOP);
    for (const pid_t process : descendants_of(worker_)) kill(process, SIGCONT);
  }

  void pass_on(int number) {
    // `timeout` and `sudo` may deliver one signal twice.
    constexpr detail::Seconds same_keystroke{0.05};
    const bool insists = number == SIGINT && stopping_ && stopping_->elapsed() > same_keystroke;
    if (insists || number == SIGQUIT) {
      fatal_signal_ = number;
      kill(worker_, SIGKILL);
    } else if (!stopping_) {
      stopping_.emplace();
      const auto byte = static_cast<char>(number);
      [[maybe_unused]] const ssize_t written = write(to_worker_.number(), &byte, 1);
    }
  }

  pid_t worker_;
  Descriptor to_worker_;
  std::optional<detail::Stopwatch> stopping_;
  int fatal_signal_ = 0;
};

}  // namespace

int run_guarded(const Scratch& scratch, const std::function<int(const Descriptor&)>& work) {
  open_standard_streams();
  adopt_orphans();
  // A shell that replaced itself with this process may have left it children of its own.
  std::set<pid_t> strangers;
  for (const pid_t process : descendants_of(getpid())) strangers.insert(process);
  const sigset_t signals = block_signals();

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) detail::fail_with_errno("make a pipe");
  const Descriptor from_guard(ends[0]);
  Descriptor to_worker(ends[1]);
  const pid_t worker = fork();
  if (worker < 0) detail::fail_with_errno("start a process");
  if (worker == 0) {
    to_worker = Descriptor();
    be_the_worker(scratch, from_guard, work);
  }

  Guard guard(worker, std::move(to_worker));
  const int status = guard.watch(signals);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  kill_descendants(strangers);
  scratch.remove();
  const int cause = guard.fatal_signal() != 0 ? guard.fatal_signal() : WTERMSIG(status);
  std::fprintf(stderr, "lockstep: killed the job on %s\n", signal_name(cause).c_str());
  return 128 + cause;
}

}  // namespace lockstep::launcher
