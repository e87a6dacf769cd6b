#include <thread>

#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/worker.h>

namespace lockstep::detail::cpu {
namespace {

/// A job keeps its arrays alive, so a program that never reads a result must not run ahead for
/// ever.
constexpr std::size_t most_jobs_waiting = 4096;

}  // namespace

class Worker::Mark final : public Event {
 public:
  Mark(Worker& worker, std::uint64_t jobs) : worker_(worker), jobs_(jobs) {}

  bool is_reached() const override {
    const std::scoped_lock lock(worker_.mutex_);
    return worker_.done_ >= jobs_;
  }

  void block_until_reached() const override {
    std::unique_lock lock(worker_.mutex_);
    worker_.sleep_until_done(lock, jobs_);
  }

 private:
  Worker& worker_;
  std::uint64_t jobs_;
};

Worker::Worker() { std::thread(&Worker::serve, this).detach(); }

void Worker::sleep_until_done(std::unique_lock<std::mutex>& lock, std::uint64_t jobs) {
  while (done_ < jobs) {
    next_awaited_ = std::min(next_awaited_, jobs);
    job_done_.wait(lock);
  }
}

void Worker::enqueue(std::function<void()> job) {
  std::unique_lock lock(mutex_);
  if (jobs_.size() >= most_jobs_waiting) sleep_until_done(lock, done_ + most_jobs_waiting / 2);
  jobs_.push_back(std::move(job));
  ++enqueued_;
  job_added_.notify_one();
}

EventHandle Worker::record() {
  const std::scoped_lock lock(mutex_);
  return std::make_shared<Mark>(*this, enqueued_);
}

void Worker::serve() {
  share_threads_with_other_devices();
  std::unique_lock lock(mutex_);
  while (true) {
    job_added_.wait(lock, [&] { return !jobs_.empty(); });
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      job();
    } catch (...) {
      defer_failure(std::current_exception());
    }
    job = nullptr;
    lock.lock();
    if (++done_ < next_awaited_) continue;
    next_awaited_ = UINT64_MAX;
    job_done_.notify_all();
  }
}

}  // namespace lockstep::detail::cpu
