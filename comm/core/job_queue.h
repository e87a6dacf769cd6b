#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include <lockstep/base/fork.h>
#include <lockstep/comm/core/thread_check.h>

namespace lockstep::detail {

class JobQueue;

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
  JobQueue(bool use_thread, bool uses_mpi) : use_thread_(use_thread), uses_mpi_(uses_mpi) {}

  std::shared_ptr<Job> submit(std::function<void()> body);
  void wait_for(const Job&);
  /// Runs `body` on the calling thread after all queued jobs, or at once from inside a job.
  void run_in_turn(const std::function<void()>& body);
  /// Fails the jobs that have not begun, and waits for the one that has.
  void close();

  bool has_waiters() const { return waiters_ > 0; }
  /// Whether this is a forked child's copy of a queue whose thread or peers are the parent's.
  bool is_inherited() const { return !owner_.is_this_one() && (uses_mpi_ || thread_.joinable()); }

  /// Within a turn: the thread that made the blocking call, or submitted the job.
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
  OwningProcess owner_;
  mutable std::mutex mutex_;
  std::condition_variable job_can_start_;
  std::condition_variable turn_ended_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::thread::id runner_;  ///< Whose turn it is.
  ThreadIdentity caller_;
  std::vector<ThreadIdentity> awaiting_own_calls_;
  int blocking_calls_ = 0;
  std::atomic<bool> have_overlapped_ = false;
  std::atomic<int> waiters_ = 0;
  bool closed_ = false;
  std::thread thread_;
};

/// False on a group's thread that nobody is blocked on: its core is better left to backward.
bool this_thread_is_awaited();

}  // namespace lockstep::detail
