#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/comm/control/local_sockets.h>
#include <lockstep/comm/control/procfs.h>
#include <lockstep/comm/control/rpc.h>
#include <lockstep/comm/watchdog/coordinator.h>
#include <lockstep/comm/watchdog/relay.h>
#include <lockstep/comm/watchdog/uplink.h>

namespace lockstep::detail::watchdog {

/// Where a coordinator may be reached, as "HOST:PORT".
struct CoordinatorAddress {
  int rank = 0;
  std::vector<std::string> addresses;
};

/// What a rank does beside sending its own heartbeats.
struct Role {
  bool relays = false;
  int ranks_to_relay = 0;  ///< Those of its machine that are no relays.
  /// A coordinator, which is a relay too, has an address to listen at.
  std::optional<std::string> address = {};
};

/// One rank's part in watching one job: a thread that sends heartbeats to both relays of its
/// machine. A relay's thread passes them on to both coordinators, and on two ranks also runs a
/// Coordinator. It never calls MPI, so it works while MPI hangs.
class Watchdog {
 public:
  /// Throws if it cannot listen where its role needs to.
  Watchdog(const JobConfig&, int rank, const Role&);
  ~Watchdog();

  std::uint64_t job() const { return config_.job; }
  int port() const { return rpc_ ? rpc_->port() : 0; }

  /// For a rank that is no relay.
  void connect_to_relays(const std::vector<int>& ranks);
  /// For a relay. It returns those that have not answered within a few seconds, and goes on trying
  /// to reach them.
  std::vector<CoordinatorAddress> connect_to_coordinators(const std::vector<CoordinatorAddress>&);
  /// Call it once all ranks have connected.
  void begin_watching();
  /// Sends a heartbeat now, and waits a moment for the replies, which bring any verdict that it
  /// leads to.
  void report_now();
  /// Ends the threads, for a process that is exiting.
  void stop();

 private:
  void on_thread(std::function<void()>);
  void stop_thread();
  void serve();
  bool is_heartbeat_due() const;
  void send_heartbeat(bool urgent);
  void send_batch();
  void report_and_wait(bool urgent, Seconds limit);
  void take_answers();
  void check_links();
  double now() const { return loop_.now().count(); }

  const JobConfig config_;
  const int rank_;
  control::EventLoop loop_;

  // Only the loop's thread uses these.
  control::FreezeWatch launcher_;
  std::optional<Coordinator> coordinator_;
  std::optional<Relay> relay_;
  std::list<Uplink> links_;
  control::LocalSockets local_sockets_;
  std::optional<control::Rpc> rpc_;
  int callers_expected_ = 0;
  std::uint64_t latest_batch_ = 0;
  bool is_watching_ = false;
  bool is_stopping_ = false;
  Heartbeat latest_;
  double next_heartbeat_ = 0;
  double blocked_before_ = 0;
  Stopwatch since_heartbeat_;

  /// The latest heartbeat that every coordinator which can still be reached has answered.
  std::uint64_t answered_ = 0;
  std::mutex answer_mutex_;  ///< Guards that.
  std::condition_variable answer_came_;
  std::thread thread_;
};

}  // namespace lockstep::detail::watchdog
