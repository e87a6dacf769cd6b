#pragma once

#include <cstddef>
#include <limits>
#include <optional>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// How a group works. One made by split() or duplicate() inherits its parent's options.
struct GroupOptions {
  /// If false, MPI carries everything.
  bool share_memory = true;
  /// If false, arrays on GPUs are staged through the host.
  bool use_nccl = true;
  /// Overrides the machine that this rank is on, so that tests can lay out several nodes.
  std::optional<int> machine;
  /// The most bytes that are staged, or sent in one message. It is the same on all ranks, and at
  /// least 8 for each rank of a node.
  std::size_t chunk_bytes = std::size_t{1} << 20;
  /// The radix of the tree that reduces between nodes. It is the same on all ranks, and at least 2.
  int fan_in = 8;
  /// An allocation of shared memory above this size is refused, as if there were no room.
  std::size_t shared_bytes_limit = std::numeric_limits<std::size_t>::max();
  /// Seconds after which a wait breaks the group, or 0 for never. A watchdog makes it needless.
  double timeout = 600;
  /// If false, jobs run on the thread that waits for them.
  bool use_thread = true;
  /// If false, any thread may make any call, and the program must keep their order itself.
  bool check_threads = true;
  /// True where the program may wait for a job in a way that the group cannot see, as on a future.
  bool jobs_are_awaited = false;
  /// If true, large sums between nodes go to MPI's own all-reduce. It is the same on all ranks.
  bool uses_mpi_collectives = false;
  /// The size of a message between nodes, on all ranks. By default the link is measured.
  std::optional<std::size_t> message_bytes;
};

/// Group::duplicate(), with other options.
Group duplicate_with(const Group&, const GroupOptions&);
/// A duplicate for an owner that fixes the order of calls itself, whichever thread makes them.
Group duplicate_for_any_thread(const Group&, bool jobs_are_awaited = false);

}  // namespace lockstep::detail
