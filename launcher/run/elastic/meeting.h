#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/comm/control/secret.h>
#include <lockstep/launcher/run/job/site.h>

namespace lockstep::launcher {

class Agent;
class Coordinator;
class Call;
struct Sighting;

/// How this machine finds the others at the endpoint, and its connections to them.
class Meeting {
 public:
  Meeting(Site, const detail::Secret&);
  ~Meeting();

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
  Line<launch::Report> call(Agent&);
  /// If `gently`, the other machines first get a moment to read what they have been sent.
  void close(bool gently);

 private:
  void start_attempt();
  void weigh_failure(const Sighting&);
  std::string endpoint_text() const;

  Site site_;
  detail::Secret secret_;
  std::future<std::unique_ptr<Sighting>> attempt_;
  std::optional<Seconds> searching_since_;
  Seconds next_attempt_{0};
  std::optional<Seconds> strange_since_;
  std::string latest_problem_;
  std::unique_ptr<Sighting> found_;  ///< The latest that succeeded.
  std::unique_ptr<Call> call_;
};

}  // namespace lockstep::launcher
