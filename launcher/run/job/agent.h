#pragma once

#include <optional>

#include <lockstep/launcher/run/job/context.h>
#include <lockstep/launcher/run/job/local_ranks.h>

namespace lockstep::launcher {

/// Does on this machine what the coordinator orders, and reports what happens.
class Agent {
 public:
  explicit Agent(Context context) : context_(context), environment_(current_environment()) {}

  void join(Connection<launch::Report>, std::string coordinator_address, launch::Join);
  void receive(const launch::Order&);
  /// Ends the ranks, since without the coordinator they may be a world that has been replaced.
  void lose_coordinator(const std::string& how);
  /// Call it when the launcher gets a signal to stop.
  void leave(int signal);

  std::vector<int> descriptors() const;
  void tick();

  /// Whether it has neither a coordinator nor ranks.
  bool is_idle() const { return !connection_ && !ranks_; }
  /// The address of the coordinator that it has, last had, or has been sent to. It may be empty.
  const std::string& coordinator_address() const { return coordinator_address_; }
  bool was_sent_on() const { return was_sent_on_; }
  const launch::Succession& succession() const { return succession_; }
  /// Set when this machine's part in the job is over.
  std::optional<int> exit_code() const { return exit_code_; }

 private:
  void open(const launch::World&);
  void finish_closing();
  std::string choose_interface(const launch::World&) const;

  Context context_;
  Environment environment_;
  std::optional<Connection<launch::Report>> connection_;
  std::string coordinator_address_;
  control::HeartbeatTimer heartbeat_{context_.loop};
  std::optional<LocalRanks> ranks_;
  bool is_closing_ = false;
  std::string loss_;  ///< What to say once the ranks have ended, if the coordinator is lost.
  launch::Succession succession_;
  bool was_sent_on_ = false;
  int leave_signal_ = 0;
  std::optional<int> exit_code_;
};

}  // namespace lockstep::launcher
