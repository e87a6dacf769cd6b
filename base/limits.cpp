#include <malloc.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <thread>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/limits.h>

namespace lockstep::detail {
namespace {

/// Version 2 has both numbers in one file, and version 1 a file for each. "max" and -1 mean none.
std::optional<int> quota_of_cgroup(const std::filesystem::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::ceil(quota / period));
}

std::optional<std::uint64_t> address_space_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

}  // namespace

// A line is "NUMBER:CONTROLLERS:PATH". Each cgroup above this process's may have a quota too, and a
// container may see its own at the root, whatever the path says.
std::optional<int> cpu_quota() {
  std::optional<int> least;
  std::ifstream cgroups("/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(cgroups, number, ':') &&
                                              std::getline(cgroups, controllers, ':') &&
                                              std::getline(cgroups, path);) {
    const bool is_version_1 = !controllers.empty();
    if (is_version_1 && (',' + controllers + ',').find(",cpu,") == std::string::npos) continue;
    std::filesystem::path folder = "/sys/fs/cgroup";
    if (is_version_1) folder /= "cpu";
    for (const auto& part : "." / std::filesystem::path(path).relative_path()) {
      folder /= part;
      if (const auto quota = quota_of_cgroup(folder))
        least = std::min(*quota, least.value_or(*quota));
    }
  }
  return least;
}

int allowed_cores() {
  cpu_set_t set;
  const int cores = sched_getaffinity(0, sizeof set, &set) == 0
                        ? CPU_COUNT(&set)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::min(cores, cpu_quota().value_or(cores));
}

void allow_descriptors(std::uint64_t more) {
  constexpr std::uint64_t usual = 768;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= usual + more) return;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur + usual + more, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

void require_address_space(std::uint64_t bytes) {
  const std::optional<std::uint64_t> limit = address_space_limit();
  if (!limit) return;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it comes before the threads.
  if (!environment_text("MALLOC_ARENA_MAX")) mallopt(M_ARENA_MAX, 1);
  const std::uint64_t used = process_status(getpid(), "VmSize") << 10;
  if (used + bytes <= *limit) return;
  fail(
      "out of memory: `ulimit -v` allows {} MiB of address space, but a rank needs about {} to "
      "start. Most of that is never used, so limit resident memory instead, as with a cgroup",
      *limit >> 20, (used + bytes) >> 20);
}

std::string note_on_address_space() {
  const std::optional<std::uint64_t> limit = address_space_limit();
  return limit ? fmt::format(" (ulimit -v allows {} MiB)", *limit >> 20) : "";
}

}  // namespace lockstep::detail
