// Until MPI has started, ranks cannot talk. But those of one machine can see each other in /proc.
#pragma once

#include <map>

#include <lockstep/base/file.h>

namespace lockstep::detail::watchdog {

enum class ProcessFlag { starting, section, verdict };

/// Other ranks see the flag for as long as the descriptor is open. It is an anonymous file, found
/// by its name in /proc/PID/fd, so nothing is left of it when a process dies.
[[nodiscard]] Descriptor raise_flag(ProcessFlag);

struct RankProcess {
  int pid = 0;
  bool is_stopped = false;
  bool is_loading = false;  ///< It is runnable, and has had hardly any processor time yet.
  bool is_starting = false;
  bool is_in_section = false;
  bool has_given_verdict = false;
};

/// The ranks that this process's launcher has started on this machine, itself included.
std::map<int, RankProcess> scan_ranks();

/// The mpirun, or MPI daemon, that started this machine's ranks.
int find_launcher();

}  // namespace lockstep::detail::watchdog
