// The devices "cpu" and "cpu:N". The first computes on the calling thread. Each of the others has a
// worker thread that plays the part of a CUDA stream.
#include <sys/mman.h>

#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/cpu/product.h>
#include <lockstep/base/fork.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail::cpu {

/// The stream of a "cpu:N" device: a thread that runs jobs in order. It lives to the end of the
/// process.
class Worker final : public Stream {
 public:
  Worker();

  void enqueue(std::function<void()> job) override;
  EventHandle record();

 private:
  class JobEvent;

  void sleep_until_done(std::unique_lock<std::mutex>&, std::uint64_t jobs);
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable job_added_;
  std::condition_variable job_done_;
  std::deque<std::function<void()>> jobs_;
  std::uint64_t enqueued_ = 0;
  std::uint64_t done_ = 0;
  std::uint64_t next_awaited_ = UINT64_MAX;  ///< Waking a sleeper after every job would be slow.
};

namespace {

/// A job keeps its arrays alive, so a program that never reads a result must not run ahead for
/// ever.
constexpr std::size_t most_jobs_waiting = 4096;

}  // namespace

class Worker::JobEvent final : public Event {
 public:
  JobEvent(Worker& worker, std::uint64_t jobs) : worker_(worker), jobs_(jobs) {}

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
  return std::make_shared<JobEvent>(*this, enqueued_);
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

namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t huge_page = std::size_t{2} << 20;

void* acquire(std::size_t bytes) {
  const bool large = bytes >= huge_page;
  void* block = nullptr;
  if (posix_memalign(&block, large ? huge_page : cache_line, bytes) != 0) return nullptr;
  // GEMM walks across rows, and so misses the TLB on nearly every small page.
  if (large) madvise(block, bytes, MADV_HUGEPAGE);
  return block;
}

void release(void* block, std::size_t /*bytes*/) { std::free(block); }

void copy_bytes(const Array& source, const Array& destination) {
  std::memcpy(destination.data(), source.data(), source.nbytes());
}

/// Without a worker this is "cpu", whose work is always finished.
///
/// A job holds its arrays, so memory is free only once no stream can touch it. A new array may
/// therefore be filled at once, by any thread.
class CpuBackend final : public Backend {
 public:
  CpuBackend() : CpuBackend(nullptr) {}
  explicit CpuBackend(std::unique_ptr<Worker> worker) : worker_(std::move(worker)) {
    for (const auto offer : offers) offer(op_kernels());
  }

  CachingAllocator& allocator() override { return allocator_; }
  const Kernels& kernels() const override { return kernels_; }
  Stream* stream() override { return worker_.get(); }
  EventHandle record() override { return worker_ ? worker_->record() : nullptr; }

  void wait_for(const EventHandle& event) override {
    if (event && !event->is_reached()) worker_->enqueue([event] { event->block_until_reached(); });
  }

  void upload(const Array& host, const Array& fresh) override { copy_bytes(host, fresh); }

  EventHandle send(const Array& source, const Array& fresh) override {
    worker_->enqueue([=] { copy_bytes(source, fresh); });
    return record();
  }

  Array borrow(const Array& array, const EventHandle& ready) override {
    wait(ready);
    return Array::wrap(array.data(), array.shape(), array.dtype(), ArrayAccess::storage(array));
  }

  void give_back(const Array& /*borrowed*/, const Array& /*array*/) override {}

 private:
  CachingAllocator allocator_{{acquire, release, true}};
  CpuKernels kernels_;
  std::unique_ptr<Worker> worker_;
};

class Devices {
 public:
  Backend& at(int index) {
    std::call_once(started_.at(index), [&] {
      CpuBackend& started = backends_[index].emplace(std::make_unique<Worker>());
      // oneDNN's statics are made by a first product. Making them now has them destroyed only after
      // finish_all(), which is registered later and so runs earlier.
      std::array<float, 8> values{};
      multiply_with_onednn({{values.data(), 2}, {values.data(), 2}, {&values[4], 2}, 2, 2, 2});
      running_[index] = &started;
      std::atexit(finish_all);
    });
    return *running_[index];
  }

  static Devices& instance() {
    static Immortal<Devices> devices;
    return devices.value;
  }

 private:
  static void finish_all() {
    if (!instance().owner_.is_this_one()) return;  // A forked child has no workers to wait for.
    for (Backend* backend : instance().running_) {
      if (backend != nullptr) backend->record()->block_until_reached();
    }
  }

  OwningProcess owner_;
  std::array<std::once_flag, most_devices> started_;
  std::array<std::optional<CpuBackend>, most_devices> backends_;
  std::array<std::atomic<Backend*>, most_devices> running_{};
};

}  // namespace

Backend& host_backend() {
  static Immortal<CpuBackend> backend;
  return backend.value;
}

Backend& device_backend(int index) { return Devices::instance().at(index); }

}  // namespace lockstep::detail::cpu
