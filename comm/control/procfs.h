// What Linux shows of other processes in /proc.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/base/polling.h>

namespace lockstep::detail::control {

/// The fields of /proc/PID/stat. All are 0 if the process has gone.
struct ProcessStat {
  bool is_stopped() const { return state == 'T' || state == 't'; }

  char state = 0;
  int parent = 0;
  double cpu_seconds = 0;
  std::uint64_t start_ticks = 0;  ///< When it was started, in clock ticks since boot.
};
/// `id` may also be a thread's.
ProcessStat process_stat(int id);

std::multimap<int, int> processes_by_parent();
/// The entries of a folder in /proc, which may vanish at any time with its process.
std::vector<std::filesystem::path> list_proc_folder(const std::filesystem::path&);

/// Notices that a process with no heartbeat, such as mpirun or its daemon, has been stopped.
class FreezeWatch {
 public:
  explicit FreezeWatch(int pid) : pid_(pid) {}

  /// Call it regularly. Once the process has been stopped for `limit`, it returns a sentence that
  /// names the process. Until then it returns an empty string.
  std::string describe_if_frozen(Seconds now, Seconds limit);

 private:
  int pid_;
  std::optional<Seconds> stopped_since_;
};

}  // namespace lockstep::detail::control
