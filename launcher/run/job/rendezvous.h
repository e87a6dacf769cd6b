#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/comm/control/secret.h>
#include <lockstep/launcher/run/job/context.h>

namespace lockstep::launcher {

class Agent;
class Coordinator;
class Call;
struct Probe;

/// How this machine finds the others at the endpoint, and its connections to them.
class Rendezvous {
 public:
  Rendezvous(Context, const detail::Secret&);
  ~Rendezvous();

  struct Role {
    bool coordinates;
    std::string address;  ///< Of the coordinator.
  };

  /// Call it on each turn while the agent has no coordinator. It never waits, and throws when
  /// there is no hope.
  std::optional<Role> search();
  /// After a search that ended with this machine coordinating.
  void admit_to(Coordinator&);
  /// After one that did not.
  Connection<launch::Report> call(Agent&);
  /// If `gently`, the other machines first get a moment to read what they have been sent.
  void close(bool gently);

 private:
  void start_attempt();
  void weigh_failure(const Probe&);
  std::string endpoint_text() const;

  Context context_;
  detail::Secret secret_;
  std::future<std::unique_ptr<Probe>> attempt_;
  std::optional<Seconds> searching_since_;
  Seconds next_attempt_{0};
  std::optional<Seconds> strange_since_;
  std::string latest_problem_;
  std::unique_ptr<Probe> found_;  ///< The latest that succeeded.
  std::unique_ptr<Call> call_;
};

}  // namespace lockstep::launcher
