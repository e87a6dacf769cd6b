#include <condition_variable>
#include <cstdint>
#include <deque>
#include <future>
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
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/core/kernel_threads.h>
#include <lockstep/array/core/philox.h>
#include <lockstep/base/fork.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/reducer/deterministic/backward.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/loader.h>

namespace lockstep::detail {
namespace {

/// The default generator for one call of Dataset::batch(). Its seed is hashed, so that its numbers
/// are unrelated to those which the model and the sampler draw from `seed`.
Generator generator_for_part(std::uint64_t seed, std::int64_t step, int part) {
  constexpr std::uint32_t purpose = 0x64617461;  // "data"
  const RandomBits bits = philox(seed, step, join_words(part, purpose));
  return Generator(join_words(bits[0], bits[1]), join_words(bits[2], bits[3]));
}

}  // namespace

/// Makes batches ahead of time on threads, assuming that each request is followed by the same
/// request for the next step.
class BatchPrefetcher {
 public:
  /// The parts from `begin` up to but without `end`, of a step's batch cut into `parts`. Each is
  /// cut again into micro-batches of at most `most` samples.
  struct Request {
    std::int64_t step;
    int parts;
    int begin;
    int end;
    std::int64_t most;

    bool operator==(const Request&) const = default;
  };

  BatchPrefetcher(std::shared_ptr<const train::Dataset> dataset, const train::Sampler& sampler,
                  std::uint64_t seed, int threads)
      : dataset_(std::move(dataset)), sampler_(sampler), seed_(seed), steps_ahead_(threads + 1) {
    if (threads < 1) fail("Loader: it cannot work with {} threads", threads);
    for (int started = 0; started < threads; ++started) {
      workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  BatchPrefetcher(const BatchPrefetcher&) = delete;
  ~BatchPrefetcher() {
    for (std::jthread& worker : workers_) worker.request_stop();
  }

  /// Waits for the batches, or throws what making them threw.
  std::vector<train::Batch> take(const Request& request) {
    if (is_inherited()) fail("Loader: a child of fork() cannot use its parent's loader");
    std::unique_lock lock(mutex_);
    if (expected_ != request) {
      expected_ = request;
      claimed_.clear();
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return !claimed_.empty(); });
    std::future<std::vector<train::Batch>> batches = std::move(claimed_.front());
    lock.unlock();
    batches.wait();
    lock.lock();
    claimed_.pop_front();
    ++expected_->step;
    changed_.notify_all();
    return batches.get();
  }

  /// Whether this is a forked child's copy, which has no threads and must not be destroyed.
  bool is_inherited() const { return !owner_.is_this_one(); }

 private:
  void work(const std::stop_token& stop) {
    keep_kernels_on_this_thread();
    const auto has_room = [&] { return expected_ && claimed_.size() < steps_ahead_; };
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, has_room) && !stop.stop_requested()) {
      Request request = *expected_;
      request.step += std::ssize(claimed_);
      std::packaged_task task([&] { return prepare(request, stop); });
      claimed_.push_back(task.get_future());
      changed_.notify_all();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::vector<train::Batch> prepare(const Request& request, const std::stop_token& stop) {
    std::vector<train::Batch> batches;
    const std::int64_t longest_part =
        divide_up(sampler_.batch_size_at(request.step), request.parts);
    const std::int64_t passes = (longest_part - 1) / request.most + 1;
    for (int part = request.begin; part < request.end && !stop.stop_requested(); ++part) {
      const std::vector<std::int64_t> indices = indices_of(request, part);
      const DefaultGenerator generator(generator_for_part(seed_, request.step, part));
      for (std::int64_t pass = 0; pass < passes; ++pass) {
        const IndexRange range = even_part(std::ssize(indices), passes, pass);
        batches.push_back(
            checked_batch(request.step, std::span(indices).subspan(range.begin, range.length())));
      }
    }
    return batches;
  }

  std::vector<std::int64_t> indices_of(const Request& request, int part) {
    const std::scoped_lock lock(sampler_mutex_);
    const auto indices = sampler_.part(request.step, part, request.parts);
    return {indices.begin(), indices.end()};
  }

  train::Batch checked_batch(std::int64_t step, std::span<const std::int64_t> indices) const {
    train::Batch batch = dataset_->batch(indices);
    if (batch.size != std::ssize(indices)) {
      fail("Loader: at step {} the dataset was asked for {} samples, but its batch has the size {}",
           step, indices.size(), batch.size);
    }
    return batch;
  }

  // Only the workers use these.
  std::shared_ptr<const train::Dataset> dataset_;
  std::mutex sampler_mutex_;
  train::Sampler sampler_;
  std::uint64_t seed_;

  OwningProcess owner_;
  std::size_t steps_ahead_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::optional<Request> expected_;
  /// For the expected request and the steps after it, once a worker has begun them.
  std::deque<std::future<std::vector<train::Batch>>> claimed_;

  std::vector<std::jthread> workers_;  ///< Last, so that they end before the rest is destroyed.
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
      {fmt::format("batch_size {}{}", options.batch_size,
                   options.drop_last ? " with drop_last" : ""),
       options.shuffle ? fmt::format("shuffling with seed {}", options.seed) : "no shuffling"});
  return sizes[0];
}

}  // namespace

Loader::Loader(std::shared_ptr<const Dataset> dataset, SamplerOptions options, Device device,
               Group group, int threads)
    : sampler_(agreed_size(dataset.get(), options, group), options),
      device_(device),
      group_(std::move(group)),
      prefetcher_(std::make_unique<detail::BatchPrefetcher>(std::move(dataset), sampler_,
                                                            options.seed, threads)) {}

Loader::Loader(Loader&&) noexcept = default;
Loader& Loader::operator=(Loader&&) noexcept = default;

Loader::~Loader() {
  if (prefetcher_ && prefetcher_->is_inherited()) std::ignore = prefetcher_.release();
}

Batch Loader::load(std::int64_t step) { return load_shards(step, group_.size()).front(); }

std::vector<Batch> Loader::load_shards(std::int64_t step, int shards) {
  if (shards < 1) detail::fail("Loader: a batch cannot have {} shards", shards);
  return load_parts(step, shards, INT64_MAX);
}

std::vector<Batch> Loader::load_micro_batches(std::int64_t step, std::int64_t most) {
  if (most < 1) detail::fail("Loader: a micro-batch cannot have at most {} samples", most);
  return load_parts(step, group_.size(), most);
}

std::vector<Batch> Loader::load_parts(std::int64_t step, int parts, std::int64_t most) {
  if (step < 0) detail::fail("Loader: there is no step {}", step);
  const auto [first, end] = detail::shards_of_rank(parts, group_.rank(), group_.size());
  std::vector<Batch> batches = prefetcher_->take({step, parts, first, end, most});
  // The copies are not made by a worker, so that a device's stream gets its work in the same
  // order in every run.
  for (Batch& batch : batches) {
    if (batch.inputs.defined()) batch.inputs = batch.inputs.to(device_);
    if (batch.targets.defined()) batch.targets = batch.targets.to(device_);
    for (auto& [name, tensor] : batch.others) tensor = tensor.to(device_);
  }
  next_step_ = step + 1;
  return batches;
}

}  // namespace lockstep::train
