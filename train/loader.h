#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <lockstep/comm/group.h>
#include <lockstep/train/dataset.h>
#include <lockstep/train/sampler.h>

namespace lockstep::detail {
class BatchPrefetcher;
}

namespace lockstep::train {

/// Gives this rank its part of each batch, while threads prepare the steps that follow. Any step
/// may be asked for at any time. What the dataset throws for a step is thrown when that is loaded.
class Loader {
 public:
  /// A collective, which refuses datasets whose sizes differ between the ranks. Each thread
  /// prepares a step of its own, so their number changes no batch.
  Loader(std::shared_ptr<const Dataset>, SamplerOptions, Device = {}, Group = Group::world(),
         int threads = 1);
  Loader(Loader&&) noexcept;
  Loader& operator=(Loader&&) noexcept;
  /// Waits only for calls of Dataset::batch() that have begun.
  ~Loader();

  std::int64_t steps_per_epoch() const { return sampler_.steps_per_epoch(); }
  std::int64_t samples_per_epoch() const { return sampler_.samples_per_epoch(); }
  const Group& group() const { return group_; }
  /// Just after the step that was loaded last, however far the threads have read ahead.
  DataPosition position() const { return position_at(next_step_); }
  DataPosition position_at(std::int64_t step) const { return sampler_.position_at(step); }

  /// Steps count on through the epochs. The part is empty where the ranks outnumber the samples.
  Batch load(std::int64_t step);
  /// Cuts the step's batch into contiguous shards (micro-batches), of which some may be empty, and
  /// gives this rank's: from shards * rank / ranks up to but without shards * (rank + 1) / ranks.
  std::vector<Batch> load_shards(std::int64_t step, int shards);
  /// This rank's part, in micro-batches of at most `most` samples. Every rank gets as many, so one
  /// may be empty.
  std::vector<Batch> load_micro_batches(std::int64_t step, std::int64_t most);

 private:
  std::vector<Batch> load_parts(std::int64_t step, int parts, std::int64_t most);

  Sampler sampler_;
  Device device_;
  Group group_;
  std::int64_t next_step_ = 0;
  std::unique_ptr<detail::BatchPrefetcher> prefetcher_;
};

}  // namespace lockstep::train
