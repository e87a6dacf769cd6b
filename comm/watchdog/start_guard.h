#pragma once

#include <future>
#include <map>
#include <optional>
#include <thread>
#include <vector>

#include <lockstep/comm/watchdog/census.h>
#include <lockstep/comm/watchdog/limits.h>

namespace lockstep::detail::watchdog {

/// Stands in for the watchdog while a thread is blocked in MPI on the way to a first group. Nothing
/// can be thrown there, so at the deadline it ends the process.
class StartGuard {
 public:
  /// The members are ranks of the world. None means all.
  explicit StartGuard(std::vector<int> members = {});
  ~StartGuard();

 private:
  void keep_watch(const std::future<void>& over);
  void examine(double now);
  bool all_are_here() const;

  const Limits limits_ = Limits::from_environment();
  const std::optional<int> rank_ = launcher_rank();
  const int world_size_;
  const int local_size_;
  std::vector<int> members_;
  const Descriptor mark_ = put_up(Mark::starting);
  std::map<int, double> last_seen_running_;
  double excused_ = 0;
  double next_warning_ = limits_.long_wait();
  std::promise<void> over_;
  std::thread thread_;
};

}  // namespace lockstep::detail::watchdog
