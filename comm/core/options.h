#pragma once

#include <cstddef>
#include <limits>
#include <optional>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// How a group works. One made by split() or duplicate() inherits its parent's options.
struct GroupOptions {
  /// Without it, MPI carries everything.
  bool share_memory = true;
  /// Without it, arrays on GPUs are staged through the host.
  bool use_nccl = true;
  /// Stands in for the machine that this rank is on.
  std::optional<int> machine;
  /// The most that is staged, or sent in one message. The same on all ranks, and at least 8 for
  /// each rank of a node.
  std::size_t chunk_bytes = std::size_t{1} << 20;
  /// The most nodes whose terms meet in one step of a reduction. The same on all ranks, at least 2.
  int fan_in = 8;
  /// One piece of shared memory above this size is refused, as if there were no room.
  std::size_t shared_bytes_limit = std::numeric_limits<std::size_t>::max();
  /// Seconds after which a wait breaks the group, or 0 for never. A watchdog makes it needless.
  double timeout = 600;
  /// Without a thread, jobs run when someone waits for them.
  bool use_thread = true;
  /// Without it, any thread may make any call, and the program answers for their order.
  bool check_threads = true;
};

/// Group::duplicate(), with other options.
Group duplicate_with(const Group&, const GroupOptions&);
/// For an owner that fixes the order of calls itself, whichever of its threads makes them.
Group duplicate_for_any_thread(const Group&);

}  // namespace lockstep::detail
