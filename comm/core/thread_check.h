// Ranks pair their collectives by order alone. Two threads that share a group may get to it in one
// order on one rank and in the other order on the next, and the sums would then mix their arrays.
#pragma once

#include <sys/types.h>

#include <compare>
#include <cstdint>
#include <map>

#include <lockstep/comm/core/call.h>

namespace lockstep::detail {

class JobQueue;

/// Tells a thread from all others, past and present. An older thread compares as less.
struct ThreadIdentity {
  std::uint64_t start_ticks = 0;
  pid_t id = 0;

  auto operator<=>(const ThreadIdentity&) const = default;
};

ThreadIdentity this_thread_identity();

/// Labels the threads that call one group, so that the handshake can compare them between ranks.
class ThreadCheck {
 public:
  /// The thread that made the group is number 0.
  explicit ThreadCheck(ThreadIdentity creator);

  /// The label of the thread whose turn it is. Throws if two threads use the group at once.
  ThreadLabel label_caller(const JobQueue&);

 private:
  void add(ThreadIdentity);
  void wait_for_second_thread(const JobQueue&) const;

  std::map<ThreadIdentity, ThreadLabel> labels_;
  std::uint32_t next_number_ = 0;
  ThreadIdentity latest_added_;
  ThreadIdentity previous_caller_;
  ThreadLabel previous_label_;
};

}  // namespace lockstep::detail
