#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>

#include <lockstep/array/backend/backend.h>

namespace lockstep::detail::cpu {

/// The stream of a "cpu:N" device: a thread that runs jobs in order. It lives to the end of the
/// process.
class Worker final : public Stream {
 public:
  Worker();

  void enqueue(std::function<void()> job) override;
  EventHandle record();

 private:
  class Mark;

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

}  // namespace lockstep::detail::cpu
