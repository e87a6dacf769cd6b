// Rendezvous: how the machines of a job find each other at the endpoint. A machine that owns the
// endpoint's address tries to listen there, and the one that succeeds becomes the coordinator. All
// others call it, and retry until it answers. The same stream then carries all reports and orders.
// After a takeover, a launcher that listens but no longer coordinates sends callers on.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/rpc.h>
#include <lockstep/launcher/run/job/agent.h>
#include <lockstep/launcher/run/job/election.h>

namespace lockstep::launcher {

class Rendezvous {
 public:
  /// The agent joins with `introduction` as soon as a coordinator answers.
  Rendezvous(Context, const control::Secret&, Agent&, launch::Join introduction);

  enum class Result { searching, hosts };
  /// Call it on each tick while the agent has no coordinator. It never waits, and throws when there
  /// is no hope. If this machine turns out to host the job, call admit_to() before the next tick.
  Result search();
  void admit_to(Coordinator&);
  void stop_admitting();
  /// Call it on the other ticks. A coordinator then looks for rivals.
  void canvass();
  /// Gives the other machines a moment to read their last orders.
  void wait_for_hang_ups();

 private:
  /// One try at each address of the endpoint in turn.
  struct Attempt {
    std::vector<std::string> addresses_left;
    bool port_is_taken = false;  ///< This machine would have listened there, and could not.
    bool all_have_refused = true;
    std::shared_ptr<control::Stream> call;
  };

  void check_deadlines() const;
  void start_lookup();
  bool may_take_over() const;
  bool take_over();
  bool listen_at(const std::string& address);
  void send_on(const std::shared_ptr<control::Stream>&);
  Result start_attempt(std::vector<std::string> addresses);
  void call_next_address(const control::CallEnd& previous);
  void join_through(const std::shared_ptr<control::Stream>&, const std::string& address);
  void end_attempt(const control::CallEnd&);
  void take_call(const std::string& method, const std::shared_ptr<control::Stream>&);
  std::string endpoint_text() const;
  Seconds now() const { return context_.loop.now(); }

  Context context_;
  control::Secret secret_;
  Agent& agent_;
  launch::Join introduction_;
  control::Rpc client_;
  std::optional<control::Rpc> server_;
  Coordinator* coordinator_ = nullptr;
  std::optional<Election> election_;
  MemberId latest_member_ = own_agent;

  bool is_at_endpoint_ = false;  ///< Whether `server_` listens there.
  bool has_joined_before_ = false;
  std::optional<Seconds> searching_since_;
  std::future<std::vector<std::string>> lookup_;
  std::vector<std::string> endpoint_addresses_;
  std::optional<Attempt> attempt_;
  Seconds next_attempt_{0};
  Seconds next_takeover_{0};
  std::optional<Seconds> stranger_since_;
  std::string latest_problem_;
};

}  // namespace lockstep::launcher
