#pragma once

#include <memory>
#include <string>
#include <vector>

#include <lockstep/comm/control/rpc.h>
#include <lockstep/comm/watchdog/failure_detector.h>
#include <lockstep/comm/watchdog/terms.h>

namespace lockstep::detail::watchdog {

/// Takes every rank's reports, and judges them. A job has two: rank 0, and a deputy that says
/// nothing for as long as it hears from rank 0.
class Coordinator {
 public:
  Coordinator(const JobConfig&, int rank, const AwakeClock&);

  void take_call(const std::string& method, const std::shared_ptr<Stream>&);
  void record(const Heartbeat&);

  /// Until then, ranks may not have connected yet.
  void begin_judging();
  /// Judges if it is time, and passes on a verdict from wherever it came. Returns when to come
  /// back.
  double attend();
  /// Whether a rank has hung up since this one last reported.
  bool wants_own_report() const { return wants_own_report_; }
  bool is_sending() const;

 private:
  bool take_heartbeat(const std::string& text, const std::shared_ptr<Stream>&, int& rank);
  void judge();
  void send_orders(int rank);

  const JobConfig config_;
  const int rank_;
  const AwakeClock& clock_;
  Roster roster_;
  FailureDetector detector_;
  std::vector<std::shared_ptr<Stream>> streams_;  ///< By rank.
  double next_judgement_ = never;
  bool wants_own_report_ = false;
  HeartbeatReply announced_;
};

/// Pronounces a verdict, unless this rank has just woken from so long a pause that the others must
/// have given it up. Their going is then no fault of theirs.
void pronounce_unless_given_up(const Failure& verdict, int rank, const Limits&, const AwakeClock&);

}  // namespace lockstep::detail::watchdog
