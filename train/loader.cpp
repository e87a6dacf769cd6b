#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include <lockstep/array/backend/draw.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/kernel_threads.h>
#include <lockstep/array/core/philox.h>
#include <lockstep/base/fork.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/reducer/deterministic/backward.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/loader.h>

namespace lockstep::detail {
namespace {

constexpr std::size_t steps_ahead = 2;

/// The default generator for one call of Dataset::batch(). Its seed is hashed, so that its numbers
/// are unrelated to those which the model and the sampler draw from `seed`.
Generator generator_for_part(std::uint64_t seed, std::int64_t step, int part) {
  constexpr std::uint32_t purpose = 0x64617461;  // "data"
  const RandomBits bits = philox(seed, step, join_words(part, purpose));
  return Generator(join_words(bits[0], bits[1]), join_words(bits[2], bits[3]));
}

}  // namespace

/// Makes batches ahead of time on a thread, assuming that each request is followed by the same
/// request for the next step.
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

  BatchPrefetcher(std::shared_ptr<const train::Dataset> dataset, train::Sampler sampler,
                  std::uint64_t seed)
      : dataset_(std::move(dataset)),
        sampler_(std::move(sampler)),
        seed_(seed),
        worker_([this](const std::stop_token& stop) { work(stop); }) {}

  /// Waits for the batches, or throws what making them threw.
  std::vector<train::Batch> take(const Request& request) {
    if (is_inherited()) fail("Loader: a child of fork() cannot use its parent's loader");
    std::unique_lock lock(mutex_);
    if (expected_ != request) {
      expected_ = request;
      ready_.clear();
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return !ready_.empty(); });
    Outcome outcome = std::move(ready_.front());
    ready_.pop_front();
    ++expected_->step;
    changed_.notify_all();
    if (outcome.failure) std::rethrow_exception(outcome.failure);
    return std::move(outcome.batches);
  }

  /// Whether this is a forked child's copy, which has no thread and must not be destroyed.
  bool is_inherited() const { return !owner_.is_this_one(); }

 private:
  struct Outcome {
    std::vector<train::Batch> batches;
    std::exception_ptr failure;
  };

  void work(const std::stop_token& stop) {
    keep_kernels_on_this_thread();
    const auto has_room = [&] { return expected_ && ready_.size() < steps_ahead; };
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, has_room) && !stop.stop_requested()) {
      const Request request = first_unprepared();
      lock.unlock();
      Outcome outcome = prepare(request, stop);
      lock.lock();
      if (request != first_unprepared()) continue;  // The caller has jumped elsewhere.
      ready_.push_back(std::move(outcome));
      changed_.notify_all();
    }
  }

  Outcome prepare(const Request& request, const std::stop_token& stop) {
    Outcome outcome;
    try {
      for (int part = request.begin; part < request.end && !stop.stop_requested(); ++part) {
        outcome.batches.push_back(prepare_part(request, part));
      }
    } catch (...) {
      outcome.failure = std::current_exception();
    }
    return outcome;
  }

  train::Batch prepare_part(const Request& request, int part) {
    const auto indices = sampler_.part(request.step, part, request.parts);
    const DefaultGenerator generator(generator_for_part(seed_, request.step, part));
    train::Batch batch = dataset_->batch(indices);
    if (batch.size != std::ssize(indices)) {
      fail("Loader: at step {} the dataset was asked for {} samples, but its batch has the size {}",
           request.step, indices.size(), batch.size);
    }
    return batch;
  }

  Request first_unprepared() const {
    Request request = *expected_;
    request.step += std::ssize(ready_);
    return request;
  }

  // Only the worker uses these.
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

namespace lockstep::train {
namespace {

/// Each rank takes its part of one batch, so all must draw the same batches.
std::int64_t agreed_size(const Dataset* dataset, const SamplerOptions& options,
                         const Group& group) {
  if (dataset == nullptr) detail::fail("Loader: the dataset is null");
  const auto sizes = detail::all_gather_number(group, dataset->size());
  for (std::size_t rank = 1; rank < sizes.size(); ++rank) {
    if (sizes[rank] != sizes[0]) {
      detail::fail("Loader: the dataset has {} samples on rank 0, but {} on rank {}", sizes[0],
                   sizes[rank], rank);
    }
  }
  detail::require_same_lines(
      "Loader", "settings", group,
      {fmt::format("batch_size {}", options.batch_size),
       options.shuffle ? fmt::format("shuffling with seed {}", options.seed) : "no shuffling"});
  return sizes[0];
}

}  // namespace

Loader::Loader(std::shared_ptr<const Dataset> dataset, SamplerOptions options, Device device,
               Group group)
    : sampler_(agreed_size(dataset.get(), options, group), options),
      device_(device),
      group_(std::move(group)),
      prefetcher_(
          std::make_unique<detail::BatchPrefetcher>(std::move(dataset), sampler_, options.seed)) {}

Loader::Loader(Loader&&) noexcept = default;
Loader& Loader::operator=(Loader&&) noexcept = default;

Loader::~Loader() {
  if (prefetcher_ && prefetcher_->is_inherited()) std::ignore = prefetcher_.release();
}

Batch Loader::load(std::int64_t step) { return load_shards(step, group_.size()).front(); }

std::vector<Batch> Loader::load_shards(std::int64_t step, int shards) {
  if (step < 0) detail::fail("Loader: there is no step {}", step);
  if (shards < 1) detail::fail("Loader: a batch cannot have {} shards", shards);
  const auto [first, end] = detail::shards_of_rank(shards, group_.rank(), group_.size());
  std::vector<Batch> batches = prefetcher_->take({step, shards, first, end});
  // The copies are not made by the worker, so that a device's stream gets its work in the same
  // order in every run.
  for (Batch& batch : batches) {
    if (batch.inputs.defined()) batch.inputs = batch.inputs.to(device_);
    if (batch.targets.defined()) batch.targets = batch.targets.to(device_);
  }
  next_step_ = step + 1;
  return batches;
}

}  // namespace lockstep::train
