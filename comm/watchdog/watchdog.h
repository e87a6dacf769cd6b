#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/comm/watchdog/coordinator.h>
#include <lockstep/comm/watchdog/line.h>
#include <lockstep/comm/watchdog/process_scan.h>

namespace lockstep::detail::watchdog {

/// One rank's part in watching one job: a thread that reports to the coordinators, and on two ranks
/// is one of them. It never calls MPI.
class Watchdog {
 public:
  /// A coordinator is given a host to listen on. Throws if it cannot.
  Watchdog(const JobConfig&, int rank, const std::optional<std::string>& host);
  ~Watchdog();

  std::uint64_t job() const { return config_.job; }
  int port() const { return loop_->port(); }

  /// Throws unless each has taken a report within a few seconds.
  void connect(const std::vector<CoordinatorAddress>& other_coordinators);
  /// Once all ranks have connected.
  void begin_watching();
  /// Reports now, and waits a moment for the answers. A verdict that the report leads to stands.
  void report_now();
  /// Ends the thread, and leaves gRPC as it is, which is all that is safe while a process exits.
  void stop();

 private:
  void on_thread(std::function<void()>);
  void serve();
  void run_errands();
  bool is_time_to_report() const;
  void report(bool urgent);
  void check_links();

  const JobConfig config_;
  const int rank_;

  // These are the thread's.
  AwakeClock clock_;
  LauncherProcess launcher_;
  std::optional<Coordinator> coordinator_;
  std::list<CoordinatorLink> links_;
  std::optional<EventLoop> loop_;
  bool is_watching_ = false;
  bool is_stopping_ = false;
  Heartbeat latest_;
  double next_report_ = 0;
  double blocked_before_ = 0;
  Stopwatch since_report_;

  std::mutex mutex_;
  std::deque<std::packaged_task<void()>> tasks_;
  std::atomic<std::uint64_t> answered_ = 0;  ///< By every coordinator that still can.
  std::thread thread_;
};

/// A thread that takes none of the program's signals, and nor do those that it starts.
std::thread start_quiet_thread(std::function<void()>);

}  // namespace lockstep::detail::watchdog
