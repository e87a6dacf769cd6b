#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace lockstep::detail {

class JobQueue;

struct Job {
  std::weak_ptr<JobQueue> queue;
  std::function<void()> body;
  std::exception_ptr failure;
  std::atomic<bool> done = false;
};

/// Runs a group's jobs and blocking calls one at a time, in the order in which they were made.
class JobQueue : public std::enable_shared_from_this<JobQueue> {
 public:
  /// The thread starts with the first job. Without one, jobs run on whichever thread waits.
  explicit JobQueue(bool use_thread) : use_thread_(use_thread) {}

  std::shared_ptr<Job> submit(std::function<void()> body);
  void wait_for(const Job&);
  /// Runs `body` on the calling thread after all queued jobs, or at once from inside a job.
  void run_in_turn(const std::function<void()>& body);
  /// Fails the jobs that have not begun, and waits for the one that has.
  void close();

  bool has_waiters() const { return waiters_ > 0; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool idle() const { return runner_ == std::thread::id(); }
  void block_until(Lock&, const std::function<bool()>& ready);
  std::exception_ptr run_as_runner(Lock&, const std::function<void()>& body);
  void run_next(Lock&);
  void serve();

  const bool use_thread_;
  std::mutex mutex_;
  std::condition_variable job_can_start_;
  std::condition_variable turn_ended_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::thread::id runner_;  ///< Whose turn it is.
  std::atomic<int> waiters_ = 0;
  bool closed_ = false;
  std::thread thread_;
};

/// False on a group's thread that nobody is blocked on: its core is better left to backward.
bool this_thread_is_awaited();

}  // namespace lockstep::detail
