// NCCL as a backend of a group.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include <lockstep/comm/core/handshake.h>
#include <lockstep/comm/core/link.h>
#include <lockstep/comm/nccl/access.h>
#include <lockstep/comm/nccl/clique.h>

namespace lockstep::detail {

/// One GPU of each rank, joined by a communicator. Its calls are steps of a collective.
class NcclTeam {
 public:
  NcclTeam(Link&, int gpu);

  /// Returns when the operations have run on every rank. The wait has the link's deadline.
  void run(std::vector<nccl::Operation>);

 private:
  /// Takes the turn in all the ranks' processes, and in it waits for what `start` begins.
  void in_turn(const std::function<void()>& start);

  Link& link_;
  ReplicaSumBan ban_;
  nccl::CommunicatorHandle communicator_;
};

/// A group's teams: one for each choice of GPUs that its ranks have made.
class NcclTeams {
 public:
  NcclTeams(Link& link, bool enabled) : link_(link), enabled_(enabled) {}

  /// A step that follows a handshake. Null on all ranks, or on none: then they stage their arrays.
  NcclTeam* find(const Agreement&);
  /// Aborts all that is in flight.
  void disband() { teams_.clear(); }

 private:
  bool all_can_join(int gpu) const;

  Link& link_;
  bool enabled_;
  std::map<std::uint64_t, std::unique_ptr<NcclTeam>> teams_;
};

}  // namespace lockstep::detail
