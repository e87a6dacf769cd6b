#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/procfs.h>
#include <lockstep/comm/watchdog/process_scan.h>

namespace lockstep::detail::watchdog {
namespace {

const char* name_of(ProcessFlag flag) {
  constexpr std::array names{"lockstep-starting", "lockstep-section", "lockstep-verdict"};
  return names.at(static_cast<std::size_t>(flag));
}

std::filesystem::path proc_of(int pid) { return fmt::format("/proc/{}", pid); }

std::optional<int> rank_of(int pid) {
  std::ifstream variables(proc_of(pid) / "environ");
  for (std::string variable; std::getline(variables, variable, '\0');) {
    for (const std::string_view name : {"OMPI_COMM_WORLD_RANK=", "PMIX_RANK=", "PMI_RANK="}) {
      if (variable.starts_with(name)) return std::atoi(&variable[name.size()]);
    }
  }
  return std::nullopt;
}

bool shows(int pid, ProcessFlag flag) {
  const std::string wanted = fmt::format("/memfd:{}", name_of(flag));
  return std::ranges::any_of(control::list_proc_folder(proc_of(pid) / "fd"), [&](const auto& link) {
    std::error_code ignored;
    return std::filesystem::read_symlink(link, ignored).string().starts_with(wanted);
  });
}

RankProcess look_at(int pid) {
  const control::ProcessStat stat = control::process_stat(pid);
  return {.pid = pid,
          .is_stopped = stat.is_stopped(),
          .is_loading = (stat.state == 'R' || stat.state == 'D') && stat.cpu_seconds < 0.5,
          .is_starting = shows(pid, ProcessFlag::starting),
          .is_in_section = shows(pid, ProcessFlag::section),
          .has_given_verdict = shows(pid, ProcessFlag::verdict)};
}

}  // namespace

Descriptor raise_flag(ProcessFlag flag) {
  return Descriptor(memfd_create(name_of(flag), MFD_CLOEXEC));
}

std::map<int, RankProcess> scan_ranks() {
  const std::multimap<int, int> children = control::processes_by_parent();
  std::map<int, RankProcess> ranks;
  std::vector<int> family{find_launcher()};
  for (std::size_t next = 0; next < family.size(); ++next) {
    const auto [first, last] = children.equal_range(family[next]);
    for (auto child = first; child != last; ++child) {
      const int pid = child->second;
      const std::optional<int> rank = rank_of(pid);
      if (!rank) continue;
      family.push_back(pid);
      // A rank may be several processes. The first that shows anything counts, or else the last.
      RankProcess& seen = ranks[*rank];
      if (!seen.is_starting && !seen.is_in_section && !seen.is_stopped) seen = look_at(pid);
    }
  }
  return ranks;
}

// A rank may be a script that starts the program, so this is the nearest ancestor with no rank.
int find_launcher() {
  int launcher = getpid();
  while (launcher > 1 && rank_of(launcher)) launcher = control::process_stat(launcher).parent;
  return launcher;
}

}  // namespace lockstep::detail::watchdog
