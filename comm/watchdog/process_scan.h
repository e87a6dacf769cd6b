// Until MPI has started, ranks cannot talk. But those of one machine can see each other in /proc.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <lockstep/base/file.h>

namespace lockstep::detail::watchdog {

enum class ProcessFlag { starting, section, verdict };

/// Shows in a census for as long as it is open. Nothing is left of it when a process dies.
[[nodiscard]] Descriptor raise_flag(ProcessFlag);

struct RankProcess {
  int pid = 0;
  bool is_stopped = false;
  bool is_loading = false;  ///< It wants to run, and has hardly had the chance yet.
  bool is_starting = false;
  bool is_in_section = false;
  bool has_given_verdict = false;
};

/// The ranks that this process's launcher has started on this machine, itself included.
std::map<int, RankProcess> scan_ranks();

/// When a process or thread was started, in clock ticks since boot. 0 if /proc does not show it.
std::uint64_t start_ticks_of(int id);

/// The mpirun, or MPI daemon, that started this machine's ranks.
class LauncherProcess {
 public:
  LauncherProcess();
  explicit LauncherProcess(int pid) : pid_(pid) {}

  /// To be called regularly. A sentence that names the process once it has been stopped for `limit`
  /// seconds, and otherwise empty.
  std::string describe_if_frozen(double now, double limit);

 private:
  int pid_;
  std::optional<double> stopped_since_;
};

}  // namespace lockstep::detail::watchdog
