#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include <lockstep/base/fork.h>
#include <lockstep/train/dataset.h>
#include <lockstep/train/sampler.h>

namespace lockstep::detail {

/// Makes batches on a thread, guessing that each request is followed by the same for the next step.
class BatchPrefetcher {
 public:
  /// The parts from `begin` up to but without `end`, of a step's batch cut into `parts`.
  struct Request {
    std::int64_t step;
    int parts;
    int begin;
    int end;

    bool operator==(const Request&) const = default;
  };

  BatchPrefetcher(std::shared_ptr<const train::Dataset>, train::Sampler, std::uint64_t seed);

  /// Waits for the batches, or throws what making them threw.
  std::vector<train::Batch> take(const Request&);
  /// Whether this is a forked child's copy, which has no thread and must not be destroyed.
  bool is_inherited() const { return !owner_.is_this_one(); }

 private:
  struct Outcome {
    std::vector<train::Batch> batches;
    std::exception_ptr failure;
  };

  void work(const std::stop_token&);
  Outcome prepare(const Request&, const std::stop_token&);
  train::Batch prepare_part(const Request&, int part);
  Request first_unprepared() const;

  // The worker's alone.
  std::shared_ptr<const train::Dataset> dataset_;
  train::Sampler sampler_;
  std::uint64_t seed_;

  OwningProcess owner_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::optional<Request> expected_;
  std::deque<Outcome> ready_;  ///< For the expected request, and the steps after it.

  std::jthread worker_;  ///< Last, so that it ends before the rest is destroyed.
};

}  // namespace lockstep::detail
