#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/comm/control/procfs.h>

namespace lockstep::detail::control {

ProcessStat process_stat(int id) {
  // The line is "ID (NAME) STATE PARENT ...", where the name may hold any character.
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", id)), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  ProcessStat stat;
  fields >> stat.state >> stat.parent;
  std::array<double, 17> numbers{};  // Numbers 9 and 10 are the ticks in user and in kernel mode.
  for (double& number : numbers) fields >> number;
  fields >> stat.start_ticks;
  stat.cpu_seconds = (numbers[9] + numbers[10]) / sysconf(_SC_CLK_TCK);
  return stat;
}

std::multimap<int, int> processes_by_parent() {
  std::multimap<int, int> processes;
  for (const std::filesystem::path& path : list_proc_folder("/proc")) {
    const int pid = std::atoi(path.filename().c_str());
    if (pid > 0) processes.emplace(process_stat(pid).parent, pid);
  }
  return processes;
}

std::vector<std::filesystem::path> list_proc_folder(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code problem;
  for (std::filesystem::directory_iterator entry(folder, problem), end; !problem && entry != end;
       entry.increment(problem)) {
    paths.push_back(entry->path());
  }
  return paths;
}

std::string FreezeWatch::describe_if_frozen(Seconds now, Seconds limit) {
  if (!process_stat(pid_).is_stopped()) {
    stopped_since_.reset();
    return "";
  }
  if (!stopped_since_) stopped_since_ = now;
  if (now - *stopped_since_ < limit) return "";
  std::string name;
  std::getline(std::ifstream(fmt::format("/proc/{}/comm", pid_)), name);
  return for_terminal(fmt::format("{} is frozen, and has been stopped for {} s (host {}, pid {})",
                                  name, limit.count(), host_name(), pid_));
}

}  // namespace lockstep::detail::control
