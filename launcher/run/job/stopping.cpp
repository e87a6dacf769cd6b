#include <csignal>
#include <functional>

#include <lockstep/launcher/run/job/stopping.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

std::vector<pid_t> processes_of(pid_t rank) {
  std::vector<pid_t> processes = descendants_of(rank);
  processes.insert(processes.begin(), rank);
  return processes;
}

/// With an EXIT trap, bash handles every fatal signal, only to run the trap and die of it.
bool saves_on_request(pid_t process) {
  std::error_code ignored;
  const auto program = std::filesystem::read_symlink(fmt::format("/proc/{}/exe", process), ignored);
  const bool handles_all = program.filename() == "bash" && has_handler(process, SIGXCPU);
  return has_handler(process, SIGUSR1) && !handles_all;
}

}  // namespace

std::vector<pid_t> savers_of(pid_t rank) {
  std::vector<pid_t> savers = processes_of(rank);
  std::erase_if(savers, std::not_fn(saves_on_request));
  return savers;
}

void signal_rank(pid_t rank, int signal) {
  for (const pid_t process : processes_of(rank)) kill(process, signal);
}

}  // namespace lockstep::launcher
