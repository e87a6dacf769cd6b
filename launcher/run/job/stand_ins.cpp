#include <fmt/format.h>
#include <sys/wait.h>

#include <csignal>
#include <system_error>
#include <thread>

#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/job/settings.h>
#include <lockstep/launcher/run/job/stand_ins.h>
#include <lockstep/launcher/run/job/world_files.h>
#include <lockstep/launcher/run/system/cores.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

WorldFiles files_from_agent() {
  const auto folder = detail::environment_text(WorldFiles::variable);
  if (!folder) detail::fail("only `lockstep run` starts this subcommand");
  return {*folder};
}

Command planned_command(const launch::LaunchSpec& plan, const launch::LaunchSpec::Rank& rank) {
  Command command{{plan.words().begin(), plan.words().end()}, current_environment()};
  for (const std::string& name : plan.unset()) command.environment.erase(name);
  for (const std::string& variable : plan.variables()) assign(command.environment, variable);
  for (const std::string& variable : rank.variables()) assign(command.environment, variable);
  return command;
}

pid_t spawn_as_a_shell_would(Command command) {
  try {
    return spawn(command);
  } catch (const std::system_error& error) {
    const bool is_script = error.code().value() == ENOEXEC &&
                           read_text(command.words.front()).find('\0') == std::string::npos;
    if (!is_script) throw;
  }
  command.words.insert(command.words.begin(), "/bin/sh");
  return spawn(std::move(command));
}

/// Signals to the whole job are for the rank, and the stand-in has to outlive it.
sigset_t block_requests_to_stop() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

/// As after MPI_Abort. How the rank ended is then only an echo.
bool mpirun_is_ending_the_job(const sigset_t& blocked) {
  const timespec no_wait{};
  for (siginfo_t signal{}; sigtimedwait(&blocked, &signal, &no_wait) > 0;) {
    if (signal.si_pid == getppid()) return true;
  }
  return false;
}

void run_rank(const WorldFiles& files, const launch::LaunchSpec& plan, launch::RankEnded& ending) {
  const launch::LaunchSpec::Rank& rank = plan.ranks().at(ending.rank());
  std::filesystem::current_path(plan.directory());
  if (!rank.processors().empty()) bind_to({rank.processors().begin(), rank.processors().end()});
  ending.set_process(spawn_as_a_shell_would(planned_command(plan, rank)));

  launch::StandInMessage note;
  note.mutable_started()->set_rank(ending.rank());
  note.mutable_started()->set_process(ending.process());
  files.send(note);

  int status = 0;
  while (waitpid(ending.process(), &status, 0) < 0 && errno == EINTR) continue;
  ending.set_code(exit_code_of(status));
  if (WIFSIGNALED(status)) ending.set_signal(WTERMSIG(status));
}

}  // namespace

int stand_in_for_rank() {
  const sigset_t blocked = block_requests_to_stop();
  const WorldFiles files = files_from_agent();
  const int rank = detail::launcher_rank().value_or(-1);
  launch::LaunchSpec plan;
  if (!plan.ParseFromString(read_text(files.plan())) || plan.ranks().count(rank) == 0) {
    detail::fail("mpirun has put rank {} on the wrong machine; unset its mapping options", rank);
  }
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    dup2(open_file(files.output(rank, stream), O_WRONLY).number(), stream);
  }

  launch::StandInMessage note;
  launch::RankEnded& ending = *note.mutable_ended();
  ending.set_rank(rank);
  try {
    run_rank(files, plan, ending);
  } catch (const std::system_error& error) {
    fmt::print(stderr, "{}\n", error.what());
    ending.set_code(exit_code::not_runnable);
  }
  if (mpirun_is_ending_the_job(blocked)) return ending.code();
  files.send(note);
  // On any other code mpirun would kill the rest at once, while they save or say what they saw.
  while (ending.code() != 0) pause();
  // mpirun objects to a rank that never started MPI only if another has started it by then.
  std::this_thread::sleep_for(std::chrono::seconds(3));
  return 0;
}

int stand_in_for_ssh(const std::vector<std::string>& words) {
  const WorldFiles files = files_from_agent();
  if (words.size() < 2) detail::fail("{} needs a host and a command", shell_command);
  launch::StandInMessage note;
  note.mutable_daemon()->set_machine(machine_of_alias(words.front()));
  note.mutable_daemon()->set_command(
      fmt::format("{}", fmt::join(words.begin() + 1, words.end(), " ")));
  files.send(note);
  return 0;
}

}  // namespace lockstep::launcher
