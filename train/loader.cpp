#include <tuple>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/reducer/deterministic/backward.h>
#include <lockstep/train/data/batch_prefetcher.h>
#include <lockstep/train/loader.h>

namespace lockstep::train {
namespace {

/// Each rank takes its part of one batch, so all must draw the same batches.
std::int64_t agreed_size(const Dataset* dataset, const SamplerOptions& options,
                         const Group& group) {
  if (dataset == nullptr) detail::fail("Loader: the dataset is null");
  const Array own = Array::from_vector<std::int64_t>({dataset->size()}, {1});
  const auto sizes = group.all_gather(own).to_vector<std::int64_t>();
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
  // Not on the worker, so that a device's stream gets its work in the same order in every run.
  for (Batch& batch : batches) {
    if (batch.inputs.defined()) batch.inputs = batch.inputs.to(device_);
    if (batch.targets.defined()) batch.targets = batch.targets.to(device_);
  }
  next_step_ = step + 1;
  return batches;
}

}  // namespace lockstep::train
