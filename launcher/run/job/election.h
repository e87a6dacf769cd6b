// Leader election, in the manner of the bully algorithm.
//
// A machine that has lost its coordinator starts one of its own. Coordinators that lack a quorum
// call the machines that they miss, and of two that meet, the one of the lower Standing sends its
// members to the other. Quorum alone decides who may train, so an election need only end.
#pragma once

#include <map>
#include <memory>
#include <string>

#include <lockstep/comm/control/rpc.h>
#include <lockstep/launcher/run/job/coordinator.h>

namespace lockstep::launcher {

class Election {
 public:
  static constexpr const char* method = "/lockstep.launch.Rendezvous/Compare";

  Election(Context context, control::Rpc& client, Coordinator& coordinator)
      : context_(context), client_(client), coordinator_(coordinator) {}
  Election(const Election&) = delete;
  Election& operator=(const Election&) = delete;
  ~Election();

  /// Calls some of these addresses, at the endpoint's port, if it is time to.
  void canvass(const std::vector<std::string>& addresses);
  void take_call(const std::shared_ptr<control::Stream>&);

 private:
  std::string standing_towards(const std::string& address) const;
  void consider(const launch::Standing&, const std::string& address);

  Context context_;
  control::Rpc& client_;
  Coordinator& coordinator_;
  std::map<std::string, std::shared_ptr<control::Stream>> calls_;  ///< By address.
  std::vector<std::weak_ptr<control::Stream>> taken_;
  std::size_t turn_ = 0;
  Seconds next_round_{0};
};

}  // namespace lockstep::launcher
