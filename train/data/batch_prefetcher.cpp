#include <utility>

#include <lockstep/array/backend/draw.h>
#include <lockstep/array/core/kernel_threads.h>
#include <lockstep/array/core/philox.h>
#include <lockstep/base/fail.h>
#include <lockstep/train/data/batch_prefetcher.h>

namespace lockstep::detail {
namespace {

constexpr std::size_t steps_ahead = 2;

/// Hashed, so that it is unrelated to the streams which the model and the sampler take from `seed`.
Generator generator_for_part(std::uint64_t seed, std::int64_t step, int part) {
  constexpr std::uint32_t purpose = 0x64617461;  // "data"
  const RandomBits bits = philox(seed, step, join_words(part, purpose));
  return Generator(join_words(bits[0], bits[1]), join_words(bits[2], bits[3]));
}

}  // namespace

BatchPrefetcher::BatchPrefetcher(std::shared_ptr<const train::Dataset> dataset,
                                 train::Sampler sampler, std::uint64_t seed)
    : dataset_(std::move(dataset)),
      sampler_(std::move(sampler)),
      seed_(seed),
      worker_([this](const std::stop_token& stop) { work(stop); }) {}

std::vector<train::Batch> BatchPrefetcher::take(const Request& request) {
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

void BatchPrefetcher::work(const std::stop_token& stop) {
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

BatchPrefetcher::Request BatchPrefetcher::first_unprepared() const {
  Request request = *expected_;
  request.step += std::ssize(ready_);
  return request;
}

BatchPrefetcher::Outcome BatchPrefetcher::prepare(const Request& request,
                                                  const std::stop_token& stop) {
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

train::Batch BatchPrefetcher::prepare_part(const Request& request, int part) {
  const auto indices = sampler_.part(request.step, part, request.parts);
  const DefaultGenerator generator(generator_for_part(seed_, request.step, part));
  train::Batch batch = dataset_->batch(indices);
  if (batch.size != std::ssize(indices)) {
    fail("Loader: at step {} the dataset was asked for {} samples, but its batch has the size {}",
         request.step, indices.size(), batch.size);
  }
  return batch;
}

}  // namespace lockstep::detail
