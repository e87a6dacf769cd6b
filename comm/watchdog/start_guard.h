#pragma once

#include <future>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/control/failure.h>
#include <lockstep/comm/watchdog/limits.h>
#include <lockstep/comm/watchdog/process_scan.h>

namespace lockstep::detail::watchdog {

/// Stands in for the watchdog while a thread is blocked in MPI on the way to a first group. Nothing
/// can be thrown there, so at the deadline it ends the process.
class StartGuard {
 public:
  /// The members are ranks of the world. None means all.
  explicit StartGuard(std::vector<int> members = {});
  ~StartGuard();

 private:
  struct History {
    double last_ran = 0;
    bool has_arrived = false;
    int times_missed = 0;
  };
  /// One for each process that holds up the others.
  struct Absences {
    std::vector<Failure> frozen;
    std::vector<Failure> late;
    std::vector<Failure> excused;
    bool speaks = true;  ///< No lower rank of this machine is waiting too.
  };

  void keep_watch(const std::future<void>& over);
  Absences find_absences(const std::map<int, RankProcess>& census, double now);
  void examine(const Absences&, double now);
  void conclude(const Failure& verdict, bool speaks, double now);
  bool all_are_here() const;

  const Limits limits_ = Limits::from_environment();
  const std::optional<int> rank_ = launcher_rank();
  const int world_size_;
  const int local_size_;
  std::vector<int> members_;
  const Descriptor mark_ = raise_flag(ProcessFlag::starting);
  Descriptor mark_of_verdict_;
  LauncherProcess launcher_;
  std::map<int, History> histories_;
  double excused_ = 0;
  double overdue_since_ = never;
  double next_warning_ = limits_.long_wait();
  std::promise<void> over_;
  std::thread thread_;
};

}  // namespace lockstep::detail::watchdog
