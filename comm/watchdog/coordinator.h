#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/comm/control/rpc.h>
#include <lockstep/comm/watchdog/config.h>
#include <lockstep/comm/watchdog/failure_detector.h>

namespace lockstep::detail::watchdog {

/// The server side of the watchdog: it takes every rank's heartbeats from the relays, runs the
/// failure detector on them, and sends out the verdict. A job has two: rank 0, and a standby that
/// gives no verdict for as long as it hears from rank 0.
class Coordinator {
 public:
  Coordinator(const JobConfig&, int rank, const control::AwakeClock&);

  void take_call(const std::string& method, const std::shared_ptr<control::Stream>&);
  void record(const control::HeartbeatBatch&);

  /// Call it once all ranks have connected. Until then, silence is no failure.
  void start_detecting() { next_check_ = now(); }
  /// Runs the detector if that is due, and passes on a verdict from any source. Returns when it is
  /// to be called next.
  double tick();
  /// Whether a rank has hung up since this rank's last heartbeat, which may now be out of date.
  bool wants_own_heartbeat() const { return wants_own_heartbeat_; }
  bool is_sending() const;

 private:
  struct RelayState {
    std::shared_ptr<control::Stream> stream;  ///< Null for this rank's own relay.
    std::uint64_t latest_batch = 0;
    std::set<int> ranks;
    bool has_hung_up = false;
  };

  bool take_batch(const std::string& text, const std::shared_ptr<control::Stream>&, int& relay);
  void note_hang_up(int rank);
  void lose_relay(int relay);
  void detect();
  void reply_to(const RelayState&) const;
  double now() const { return clock_.now().count(); }

  const JobConfig config_;
  const int rank_;
  const control::AwakeClock& clock_;
  Roster roster_;
  FailureDetector detector_;
  std::map<int, RelayState> relays_;  ///< By rank.
  double next_check_ = never;
  bool wants_own_heartbeat_ = false;
  bool has_announced_verdict_ = false;
  bool is_dismissed_ = false;
};

/// The standing verdict as heartbeats carry it, with an empty text if there is none.
Failure verdict_to_send();

/// Pronounces a verdict, unless this rank has just woken from so long a pause that the others must
/// have given it up. It is then the one at fault, and does not blame them for having gone.
void pronounce_unless_given_up(const Failure& verdict, int rank, const Limits&,
                               const control::AwakeClock&);

}  // namespace lockstep::detail::watchdog
