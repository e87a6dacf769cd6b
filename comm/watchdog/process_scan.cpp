#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include <lockstep/comm/watchdog/process_scan.h>
#include <lockstep/comm/watchdog/rank_state.h>
#include <lockstep/comm/watchdog/wording.h>

namespace lockstep::detail::watchdog {
namespace {

const char* name_of(ProcessFlag mark) {
  constexpr std::array names{"lockstep-starting", "lockstep-section", "lockstep-verdict"};
  return names.at(static_cast<std::size_t>(mark));
}

std::filesystem::path proc_of(int pid) { return fmt::format("/proc/{}", pid); }

/// Calls `visit` with each entry that there is. A process may end at any time.
template <class Visit>
void for_each_in(const std::filesystem::path& folder, const Visit& visit) {
  std::error_code problem;
  for (std::filesystem::directory_iterator entry(folder, problem), end; !problem && entry != end;
       entry.increment(problem)) {
    visit(entry->path());
  }
}

struct Lineage {
  bool is_stopped() const { return state == 'T' || state == 't'; }

  char state = 0;
  int parent = 0;
  double cpu_seconds = 0;
  std::uint64_t start_ticks = 0;
};

Lineage lineage_of(int pid) {
  std::string line;
  std::getline(std::ifstream(proc_of(pid) / "stat"), line);
  Lineage lineage;
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  fields >> lineage.state >> lineage.parent;
  std::array<double, 17> numbers{};  // Of which 9 and 10 are its ticks in user and kernel mode.
  for (double& number : numbers) fields >> number;
  fields >> lineage.start_ticks;
  lineage.cpu_seconds = (numbers[9] + numbers[10]) / sysconf(_SC_CLK_TCK);
  return lineage;
}

std::optional<int> rank_of(int pid) {
  std::ifstream variables(proc_of(pid) / "environ");
  for (std::string variable; std::getline(variables, variable, '\0');) {
    for (const std::string_view name : {"OMPI_COMM_WORLD_RANK=", "PMIX_RANK=", "PMI_RANK="}) {
      if (variable.starts_with(name)) return std::atoi(&variable[name.size()]);
    }
  }
  return std::nullopt;
}

bool shows(int pid, ProcessFlag mark) {
  const std::string wanted = fmt::format("/memfd:{}", name_of(mark));
  bool found = false;
  for_each_in(proc_of(pid) / "fd", [&](const std::filesystem::path& descriptor) {
    std::error_code ignored;
    found =
        found || std::filesystem::read_symlink(descriptor, ignored).string().starts_with(wanted);
  });
  return found;
}

RankProcess look_at(int pid) {
  const Lineage lineage = lineage_of(pid);
  return {.pid = pid,
          .is_stopped = lineage.is_stopped(),
          .is_loading = (lineage.state == 'R' || lineage.state == 'D') && lineage.cpu_seconds < 0.5,
          .is_starting = shows(pid, ProcessFlag::starting),
          .is_in_section = shows(pid, ProcessFlag::section),
          .has_given_verdict = shows(pid, ProcessFlag::verdict)};
}

/// A rank may be a script that starts the program, so this is the first process above with no rank.
int find_launcher() {
  int launcher = getpid();
  while (launcher > 1 && rank_of(launcher)) launcher = lineage_of(launcher).parent;
  return launcher;
}

}  // namespace

Descriptor raise_flag(ProcessFlag mark) {
  return Descriptor(memfd_create(name_of(mark), MFD_CLOEXEC));
}

std::map<int, RankProcess> scan_ranks() {
  std::multimap<int, int> children;
  for_each_in("/proc", [&](const std::filesystem::path& path) {
    const int pid = std::atoi(path.filename().c_str());
    if (pid > 0) children.emplace(lineage_of(pid).parent, pid);
  });

  std::map<int, RankProcess> census;
  std::vector<int> family{find_launcher()};
  for (std::size_t next = 0; next < family.size(); ++next) {
    const auto [first, last] = children.equal_range(family[next]);
    for (auto child = first; child != last; ++child) {
      const int pid = child->second;
      const std::optional<int> rank = rank_of(pid);
      if (!rank) continue;
      family.push_back(pid);
      // Of the processes of one rank, the first that shows anything counts, or else the last.
      RankProcess& sighting = census[*rank];
      if (!sighting.is_starting && !sighting.is_in_section && !sighting.is_stopped)
        sighting = look_at(pid);
    }
  }
  return census;
}

std::uint64_t start_ticks_of(int id) { return lineage_of(id).start_ticks; }

LauncherProcess::LauncherProcess() : pid_(find_launcher()) {}

std::string LauncherProcess::describe_if_frozen(double now, double limit) {
  if (!lineage_of(pid_).is_stopped()) {
    stopped_since_.reset();
    return "";
  }
  if (!stopped_since_) stopped_since_ = now;
  if (now - *stopped_since_ < limit) return "";
  std::string name;
  std::getline(std::ifstream(proc_of(pid_) / "comm"), name);
  return for_terminal(fmt::format("{} is frozen, and has been stopped for {} s (host {}, pid {})",
                                  name, limit, make_heartbeat(0).host, pid_));
}

}  // namespace lockstep::detail::watchdog
