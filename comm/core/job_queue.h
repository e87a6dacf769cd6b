// The order of the calls on one group: the queue that keeps it, and the check on their threads.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <compare>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <lockstep/base/fork.h>
#include <lockstep/comm/core/handshake.h>

namespace lockstep::detail {

class JobQueue;

/// Identifies a thread among all others, past and present. An older thread compares as less.
struct ThreadIdentity {
  std::uint64_t start_ticks = 0;
  pid_t id = 0;

  auto operator<=>(const ThreadIdentity&) const = default;
};

ThreadIdentity this_thread_identity();

struct Job {
  std::weak_ptr<JobQueue> queue;
  std::function<void()> body;
  ThreadIdentity submitter;
  std::exception_ptr failure;
  std::atomic<bool> done = false;
};

/// Runs a group's jobs and blocking calls one at a time, in the order in which they were made.
class JobQueue : public std::enable_shared_from_this<JobQueue> {
 public:
  /// The thread starts with the first job. Without one, jobs run on whichever thread waits.
  /// `interrupt` makes the running job end soon. It is not called after close().
  JobQueue(bool use_thread, bool uses_mpi, std::function<void()> interrupt)
      : use_thread_(use_thread), uses_mpi_(uses_mpi), interrupt_(std::move(interrupt)) {}

  std::shared_ptr<Job> submit(std::function<void()> body);
  void wait_for(const Job&);
  /// Runs `body` on the calling thread after all queued jobs, or at once from inside a job.
  void run_in_order(const std::function<void()>& body);
  /// Fails the jobs that have not begun, and waits for the one that has.
  void close();

  bool has_waiters() const { return waiters_ > 0; }
  /// Whether this is a forked child's copy of a queue whose thread or peers are the parent's.
  bool is_inherited() const { return !owner_.is_this_one() && (uses_mpi_ || thread_.joinable()); }

  /// The thread that made the running blocking call, or that submitted the running job.
  ThreadIdentity caller() const { return caller_; }
  /// Whether a thread has ever begun a blocking call while another was in one.
  bool blocking_calls_have_overlapped() const { return have_overlapped_; }
  /// The threads that are in a blocking call, or wait for a job that they submitted.
  std::vector<ThreadIdentity> threads_awaiting_own_calls() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool idle() const { return runner_ == std::thread::id(); }
  void block_until(Lock&, const std::function<bool()>& ready);
  void refuse_if_inherited() const;
  std::exception_ptr run_as_runner(Lock&, ThreadIdentity caller, const std::function<void()>& body);
  void run_next(Lock&);
  void serve();

  const bool use_thread_;
  const bool uses_mpi_;
  const std::function<void()> interrupt_;
  OwningProcess owner_;
  mutable std::mutex mutex_;
  std::condition_variable job_can_start_;
  std::condition_variable call_ended_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::thread::id runner_;  ///< The thread that is running a job or a blocking call, if any.
  ThreadIdentity caller_;
  std::vector<ThreadIdentity> awaiting_own_calls_;
  int blocking_calls_ = 0;
  std::atomic<bool> have_overlapped_ = false;
  std::atomic<int> waiters_ = 0;
  bool closed_ = false;
  std::thread thread_;
};

/// False on a group's thread while no other thread waits for it. It then sleeps between polls
/// instead of spinning, which leaves its core to backward.
bool this_thread_is_awaited();

/// Ranks pair their collectives by order alone. Two threads that share a group may reach it in one
/// order on one rank and in the other order on the next, and the sums would then mix their arrays.
/// This labels the threads that call a group, so that the handshake can compare them between ranks.
class ThreadCheck {
 public:
  /// The thread that made the group is number 0.
  explicit ThreadCheck(ThreadIdentity creator);

  /// The label of the thread that made the running call. Throws if two threads use the group at
  /// once.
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
