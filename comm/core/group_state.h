#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <lockstep/base/fork.h>
#include <lockstep/comm/core/handshake.h>
#include <lockstep/comm/core/job_queue.h>
#include <lockstep/comm/core/link.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/comm/core/thread_check.h>
#include <lockstep/comm/group.h>
#include <lockstep/comm/nccl/transport.h>
#include <lockstep/comm/shm/node_group.h>

namespace lockstep::detail {

/// What the ranks of a new group have settled among themselves. By default, a world of one.
struct Charter {
  std::shared_ptr<Network> network;
  std::shared_ptr<Channel> channel;
  std::vector<int> machines = {0};  ///< For each rank.
  std::vector<int> leaders = {0};   ///< For each rank, the lowest that it shares memory with.
  std::shared_ptr<SharedMemory> board;
  GroupOptions options;
  ThreadIdentity creator = this_thread_identity();
};

/// What the handles to one group share.
struct GroupState {
  explicit GroupState(const Charter&);
  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;
  ~GroupState();

  /// Runs one collective in its turn: the handshake, then `body`. A rank that fails half way
  /// would leave the others waiting, so whatever is thrown breaks the group.
  void run(CallDescriptor, const std::function<void(const Agreement&)>& body);
  void run(const Call&, const std::function<void()>& body);
  void abort(const std::string& reason);

  const GroupOptions options;
  const std::vector<int> machines;
  Link link;
  NodeGroup node;
  NcclTeams teams;
  const std::shared_ptr<JobQueue> queue;
  ThreadCheck threads;
};

struct GroupAccess {
  static Group make(const Charter& charter) {
    // Destroying the state tells the peers that this rank has left, which a forked child must not.
    const auto owned = std::make_shared<ProcessOwned<GroupState>>(charter);
    return Group({owned, &owned->value});
  }
  static GroupState& state(const Group& group) { return *group.state_; }
};

/// A collective of `parent`: a new group of the ranks that gave the same color.
Group form_group(GroupState& parent, Call::Kind, int color, const GroupOptions&);
/// A collective of all the network's ranks: their first group.
Group found_group(const std::shared_ptr<Network>&, const GroupOptions&);

}  // namespace lockstep::detail
