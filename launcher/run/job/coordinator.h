#pragma once

#include <optional>
#include <set>

#include <lockstep/launcher/run/job/exit_analysis.h>
#include <lockstep/launcher/run/job/membership.h>
#include <lockstep/launcher/run/job/quorum.h>
#include <lockstep/launcher/run/job/restart_policy.h>

namespace lockstep::launcher {

/// The job's state machine. It gathers machines, opens a world on them, supervises it, closes it,
/// and then either finishes the job or gathers machines for a restart.
///
/// A world's outcome is decided only when each of its machines has confirmed that it is closed, or
/// is lost. So ranks that fail because a machine has gone are never taken for a failure of the
/// program.
class Coordinator {
 public:
  explicit Coordinator(Context context) : context_(context), membership_(context) {}

  void join(MemberId, Connection<launch::Order>, const launch::Join&);
  void receive(MemberId, const launch::Report&);
  void lose(MemberId, const std::string& how);
  void tick();

  // For the election.
  launch::Standing standing() const;
  /// The machines whose votes it lacks. It is empty while there is a quorum.
  std::vector<std::string> missing_addresses() const;
  bool has_member_at(const std::string& address) const;
  /// Sends all members to the coordinator at that address, unless they are in a world.
  void yield_to(const std::string& address);
  bool has_yielded() const { return has_yielded_; }

 private:
  struct World {
    std::vector<MemberId> machines;
    ExitAnalysis exits;
    std::optional<Seconds> stop_deadline;   ///< Set once the ranks are asked to stop.
    std::optional<Seconds> close_deadline;  ///< Set once the agents are told to close it.
    std::set<MemberId> unclosed;
    bool lost_a_machine = false;
    bool has_trained = false;
    std::vector<RestartPolicy::Machine> identities;
  };

  void gather();
  void wait_for_machines(const std::string& problem, Seconds limit, const std::string& advice);
  void open();
  void adopt(const launch::Succession&);
  void publish_succession();
  /// Returns whether the job goes on.
  bool restart_after_failure(const World&, const Outcome&);
  void dismiss(MemberId, int code, const std::string& text);
  void supervise();
  void leave(MemberId, int signal);
  void stop(int signal);
  void close();
  void await_closing();
  void conclude(const World&);
  void finish_on_request();
  void finish(int code, const std::string& text);
  void send_to_world(const launch::Order&);
  bool is_in_world(MemberId) const;
  Seconds now() const { return context_.loop.now(); }

  Context context_;
  Membership membership_;
  Quorum quorum_;
  RestartPolicy policy_;
  std::optional<World> world_;
  bool has_trained_ = false;
  bool has_yielded_ = false;
  int worlds_ = 0;
  int failures_ = 0;
  int stop_signal_ = 0;
  Outcome latest_outcome_{Outcome::Kind::interrupted};
  Seconds latest_arrival_{0};
  std::optional<Seconds> waiting_since_;
  std::string announced_problem_;
};

}  // namespace lockstep::launcher
