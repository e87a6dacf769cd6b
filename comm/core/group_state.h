#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>

#include <lockstep/base/fork.h>
#include <lockstep/comm/core/job_queue.h>
#include <lockstep/comm/core/transport.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// What the handles to one group share. It is implemented with Group, in comm/group.cpp.
struct GroupState {
  explicit GroupState(GroupConfig, ThreadIdentity creator = this_thread_identity());
  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;
  ~GroupState();

  /// Runs one collective after all earlier ones: the handshake, then `body`. A rank that fails half
  /// way would leave the others waiting, so whatever is thrown breaks the group. `reduced` are the
  /// segments that `body` will reduce, whose whereabouts the handshake compares.
  void run(CallDescriptor, const std::function<void(const Agreement&)>& body,
           std::span<const Segment> reduced = {});
  /// As run(), but it does not count in time_blocked().
  void run_untimed(CallDescriptor, const std::function<void(const Agreement&)>& body,
                   std::span<const Segment> reduced = {});
  /// The transport that carries a collective. All ranks get the same kind. It may connect NCCL, so
  /// it is a step of that collective.
  Transport& transport_for(const Agreement&);

  /// A collective on checked segments that have their events. Returns the total count.
  double all_reduce(const CallDescriptor&, std::span<const Segment>);
  /// A collective: a new group of the ranks that gave the same color.
  Group split(Call::Kind, int color, const GroupOptions&);

  const std::unique_ptr<Link> link;
  const std::unique_ptr<HostTransport> host;
  /// By GpuChoice::digest. An entry is null if NCCL cannot join those GPUs.
  std::map<std::uint64_t, std::unique_ptr<Transport>> gpu_transports;
  const std::shared_ptr<JobQueue> queue;
  ThreadCheck threads;
};

struct GroupAccess {
  static Group make(GroupConfig config, ThreadIdentity creator = this_thread_identity()) {
    // Destroying the state tells the peers that this rank has left, which a forked child must not.
    const auto owned = std::make_shared<ProcessOwned<GroupState>>(std::move(config), creator);
    return Group({owned, &owned->value});
  }
  static GroupState& state(const Group& group) { return *group.state_; }
};

}  // namespace lockstep::detail
