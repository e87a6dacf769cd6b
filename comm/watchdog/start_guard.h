#pragma once

#include <future>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/control/procfs.h>
#include <lockstep/comm/watchdog/config.h>
#include <lockstep/comm/watchdog/process_scan.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {

/// The failure detector for start-up, while a thread is blocked in MPI on the way to a first group
/// and no heartbeat can be sent. It scans this machine's ranks in /proc twice a second, and gives a
/// verdict at the deadline. Nothing can be thrown out of MPI, so only the failure policy ends that
/// wait.
class StartGuard {
 public:
  /// `members` are ranks of MPI_COMM_WORLD. An empty list means all of them.
  explicit StartGuard(std::vector<int> members = {});
  ~StartGuard();

 private:
  struct History {
    double last_ran = 0;
    bool has_arrived = false;
    int times_missed = 0;
  };
  /// The processes that hold up the others, with one Failure for each.
  struct Absences {
    std::vector<Failure> frozen;
    std::vector<Failure> late;
    std::vector<Failure> excused;  ///< These are late, but in a Section.
    bool speaks = true;  ///< This is the lowest waiting rank of its machine, so it prints.
  };

  void keep_watch(const std::future<void>& over);
  Absences find_absences(const std::map<int, RankProcess>& processes, double now);
  void examine(const Absences&, double now);
  void conclude(const Failure& verdict, bool speaks, double now);
  bool all_are_here() const;

  const Limits limits_ = Limits::from_environment();
  const std::optional<int> rank_ = launcher_rank();
  const int world_size_;
  const int local_size_;
  std::vector<int> members_;
  const Descriptor starting_flag_ = raise_flag(ProcessFlag::starting);
  Descriptor verdict_flag_;
  control::FreezeWatch launcher_{find_launcher()};
  std::map<int, History> histories_;
  double excused_ = 0;  ///< When it last waited for nothing but sections.
  double overdue_since_ = never;
  double next_warning_ = limits_.long_wait();
  std::promise<void> over_;
  std::thread thread_;
};

}  // namespace lockstep::detail::watchdog
