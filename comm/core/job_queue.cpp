#include <unistd.h>

#include <algorithm>
#include <utility>

#include <lockstep/array/core/kernel_threads.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/polling.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/control/procfs.h>
#include <lockstep/comm/core/interruption.h>
#include <lockstep/comm/core/job_queue.h>
#include <lockstep/comm/group.h>
#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep {
namespace detail {
namespace {

thread_local const JobQueue* queue_of_this_thread = nullptr;

/// When two threads are both new to a group, whichever comes first gets the next label, so the
/// handshake cannot tell them apart. The first therefore waits this long for a second to appear.
constexpr Seconds time_for_second_thread{0.05};
/// A program that starts a thread for each step must not wait each time.
constexpr std::uint32_t most_threads_that_wait = 8;
/// Bounds the memory of such a program. All ranks forget at the same call, so their labels agree.
constexpr std::size_t most_threads_remembered = 1024;

[[noreturn]] void refuse_two_threads() {
  fail<GroupError>(
      "two threads use one Group at once, so the ranks may pair their calls wrongly; give each "
      "thread a duplicate() of its own");
}

}  // namespace

bool this_thread_is_awaited() {
  return queue_of_this_thread == nullptr || queue_of_this_thread->has_waiters();
}

std::shared_ptr<Job> JobQueue::submit(std::function<void()> body) {
  refuse_if_inherited();
  auto job = std::make_shared<Job>();
  job->queue = weak_from_this();
  job->body = std::move(body);
  {
    const Lock lock(mutex_);
    if (closed_) fail<GroupError>("submit: the group is being destroyed");
    job->submitter = runner_ == std::this_thread::get_id() ? caller_ : this_thread_identity();
    if (use_thread_ && !thread_.joinable()) {
      // A child may take over a world of one that had no thread at the fork.
      if (!owner_.is_this_one()) owner_ = {};
      thread_ = std::thread([self = shared_from_this()] { self->serve(); });
    }
    jobs_.push_back(job);
  }
  job_can_start_.notify_one();
  return job;
}

void JobQueue::wait_for(const Job& job) {
  if (job.done) return;
  refuse_if_inherited();
  const Span span(SpanKind::blocked, "wait", "wait");
  const watchdog::BusyScope waiting(watchdog::BusyScope::By::waiting_for_a_group);
  Lock lock(mutex_);
  if (!job.done && runner_ == std::this_thread::get_id()) {
    fail("wait: a job cannot wait for later work of its own group; make the blocking call");
  }
  const ThreadIdentity waiter = this_thread_identity();
  if (waiter == job.submitter) awaiting_own_calls_.push_back(waiter);
  block_until(lock, [&] { return job.done.load(); });
  std::erase(awaiting_own_calls_, waiter);
}

void JobQueue::run_in_order(const std::function<void()>& body) {
  refuse_if_inherited();
  Lock lock(mutex_);
  if (runner_ == std::this_thread::get_id()) {
    lock.unlock();
    body();
    return;
  }
  const ThreadIdentity caller = this_thread_identity();
  if (++blocking_calls_ > 1) have_overlapped_ = true;
  awaiting_own_calls_.push_back(caller);
  block_until(lock, [&] { return idle() && jobs_.empty(); });
  const std::exception_ptr failure = run_as_runner(lock, caller, body);
  std::erase(awaiting_own_calls_, caller);
  --blocking_calls_;
  if (!jobs_.empty()) job_can_start_.notify_one();
  if (failure) std::rethrow_exception(failure);
}

std::vector<ThreadIdentity> JobQueue::threads_awaiting_own_calls() const {
  const Lock lock(mutex_);
  return awaiting_own_calls_;
}

void JobQueue::refuse_if_inherited() const {
  if (is_inherited()) fail<GroupError>("Group: a child of fork() cannot use its parent's group");
}

void JobQueue::close() {
  Lock lock(mutex_);
  closed_ = true;
  const auto cancelled = std::exchange(jobs_, {});
  for (const auto& job : cancelled) {
    job->failure = std::make_exception_ptr(GroupError("wait: the group was destroyed first"));
    job->done = true;
  }
  lock.unlock();
  job_can_start_.notify_one();
  call_ended_.notify_all();
  if (thread_.get_id() == std::this_thread::get_id()) {
    thread_.detach();  // A job held the last handle to its own group.
  } else if (thread_.joinable()) {
    thread_.join();
  }
}

void JobQueue::block_until(Lock& lock, const std::function<bool()>& ready) {
  const auto must_run_a_job = [&] { return !use_thread_ && idle() && !jobs_.empty(); };
  const auto can_go_on = [&] { return ready() || must_run_a_job(); };
  ++waiters_;
  while (!ready()) {
    if (must_run_a_job()) {
      run_next(lock);
    } else if (!call_ended_.wait_for(lock, between_interruption_checks, can_go_on)) {
      lock.unlock();
      const bool must_end = is_interrupted();
      lock.lock();
      if (must_end && !closed_) interrupt_();
    }
  }
  --waiters_;
}

std::exception_ptr JobQueue::run_as_runner(Lock& lock, ThreadIdentity caller,
                                           const std::function<void()>& body) {
  const watchdog::BusyScope turn(watchdog::BusyScope::By::running_a_job);
  std::exception_ptr failure;
  runner_ = std::this_thread::get_id();
  caller_ = caller;
  lock.unlock();
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  runner_ = {};
  call_ended_.notify_all();
  return failure;
}

void JobQueue::run_next(Lock& lock) {
  const std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  // The job's captures are destroyed with no lock held, and before any waiter resumes.
  job->failure = run_as_runner(lock, job->submitter, [&] { std::exchange(job->body, nullptr)(); });
  job->done = true;
}

void JobQueue::serve() {
  queue_of_this_thread = this;
  keep_kernels_on_this_thread();
  Lock lock(mutex_);
  while (true) {
    job_can_start_.wait(lock, [&] { return closed_ || (idle() && !jobs_.empty()); });
    if (closed_) return;
    run_next(lock);
  }
}

ThreadIdentity this_thread_identity() {
  thread_local const ThreadIdentity identity{control::process_stat(gettid()).start_ticks, gettid()};
  return identity;
}

ThreadCheck::ThreadCheck(ThreadIdentity creator) { add(creator); }

ThreadLabel ThreadCheck::label_caller(const JobQueue& queue) {
  const ThreadIdentity caller = queue.caller();
  if (caller != previous_caller_) {
    if (!labels_.contains(caller)) {
      if (next_number_ <= most_threads_that_wait) wait_for_second_thread(queue);
      add(caller);
    }
    previous_caller_ = caller;
    previous_label_ = labels_.find(caller)->second;
  }
  if (queue.blocking_calls_have_overlapped()) refuse_two_threads();
  return previous_label_;
}

void ThreadCheck::add(ThreadIdentity thread) {
  if (labels_.size() == most_threads_remembered) labels_.clear();
  const bool is_older = next_number_ > 1 && thread < latest_added_;
  labels_[thread] = {.number = next_number_++, .is_older_than_previous = is_older};
  latest_added_ = thread;
}

void ThreadCheck::wait_for_second_thread(const JobQueue& queue) const {
  const auto is_new = [&](ThreadIdentity thread) { return !labels_.contains(thread); };
  const bool has_come = poll_for(time_for_second_thread, [&] {
    return std::ranges::count_if(queue.threads_awaiting_own_calls(), is_new) > 1;
  });
  if (has_come) refuse_two_threads();
}

}  // namespace detail

void Work::wait() const {
  if (!job_) return;
  if (const auto queue = job_->queue.lock()) queue->wait_for(*job_);
  try {
    // If the queue is gone, only this read of `done` synchronises with the job's thread.
    if (job_->done && job_->failure) std::rethrow_exception(job_->failure);
  } catch (const detail::watchdog::PeerGone& gone) {
    detail::watchdog::note_missed(gone);
    throw;
  }
}

bool Work::done() const { return !job_ || job_->done; }

}  // namespace lockstep
