#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/train/logging/process_status.h>

namespace lockstep::detail {
namespace {

/// What the process's standard output is, such as "/dev/pts/3". Empty if that cannot be seen.
std::string output_of(pid_t process) {
  std::error_code ignored;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", process), ignored);
}

/// The number after `label` in the process's status, or 0 if that cannot be seen.
std::int64_t status_number(pid_t process, std::string_view label) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(label)) return std::stoll(line.substr(label.size()));
  }
  return 0;
}

pid_t parent_of(pid_t process) { return static_cast<pid_t>(status_number(process, "PPid:")); }

}  // namespace

std::int64_t peak_rss_kib() { return status_number(getpid(), "VmHWM:"); }

bool output_reaches_terminal() {
  if (isatty(STDOUT_FILENO) == 0 || environment_text("TERM").value_or("dumb") == "dumb") {
    return false;
  }
  if (!launcher_rank()) return true;

  // mpirun gives each rank a terminal even when its own output goes to a file. So ask about the
  // output of mpirun: the nearest ancestor that does not share ours.
  const std::string own = output_of(getpid());
  pid_t ancestor = getppid();
  while (ancestor > 0 && output_of(ancestor) == own) ancestor = parent_of(ancestor);
  const std::string output = output_of(ancestor);
  return output.starts_with("/dev/pts/") || output.starts_with("/dev/tty");
}

}  // namespace lockstep::detail
