#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/comm/control/procfs.h>
#include <lockstep/comm/control/rpc.h>
#include <lockstep/comm/watchdog/coordinator.h>

namespace lockstep::detail::watchdog {

/// Where a coordinator may be reached, as "HOST:PORT".
struct CoordinatorAddress {
  int rank = 0;
  std::vector<std::string> addresses;
};

/// One rank's part in watching one job: a thread that sends heartbeats to both coordinators, and on
/// two ranks also runs a Coordinator. It never calls MPI, so it works while MPI hangs.
class Watchdog {
 public:
  /// A coordinator is given the address to listen at. Throws if it cannot.
  Watchdog(const JobConfig&, int rank, const std::optional<std::string>& address);
  ~Watchdog();

  std::uint64_t job() const { return config_.job; }
  int port() const { return rpc_->port(); }

  /// Throws unless each of them answers a heartbeat within a few seconds.
  void connect(const std::vector<CoordinatorAddress>& other_coordinators);
  /// Call it once all ranks have connected.
  void begin_watching();
  /// Sends a heartbeat now, and waits a moment for the replies, which bring any verdict that it
  /// leads to.
  void report_now();
  /// Ends the threads, for a process that is exiting.
  void stop();

 private:
  class CoordinatorLink;

  void on_thread(std::function<void()>);
  void stop_thread();
  void serve();
  bool is_heartbeat_due() const;
  void send_heartbeat(bool urgent);
  void check_links();
  double now() const { return loop_.now().count(); }

  const JobConfig config_;
  const int rank_;
  control::EventLoop loop_;

  // Only the loop's thread uses these.
  control::FreezeWatch launcher_;
  std::optional<Coordinator> coordinator_;
  std::list<CoordinatorLink> links_;
  std::optional<control::Rpc> rpc_;
  bool is_watching_ = false;
  bool is_stopping_ = false;
  Heartbeat latest_;
  double next_heartbeat_ = 0;
  double blocked_before_ = 0;
  Stopwatch since_heartbeat_;

  /// The latest heartbeat that every coordinator which is still connected has answered.
  std::atomic<std::uint64_t> answered_ = 0;
  std::thread thread_;
};

}  // namespace lockstep::detail::watchdog
