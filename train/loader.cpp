#include <utility>

#include <lockstep/array/fail.h>
#include <lockstep/train/loader.h>

namespace lockstep::train {
namespace {

std::int64_t agreed_size(const Dataset* dataset, const Group& group) {
  if (dataset == nullptr) detail::fail("Loader: the dataset is null");
  const Array own = Array::from_vector<std::int64_t>({dataset->size()}, {1});
  const auto sizes = group.all_gather(own).to_vector<std::int64_t>();
  for (std::size_t rank = 1; rank < sizes.size(); ++rank) {
    if (sizes[rank] != sizes[0]) {
      detail::fail("Loader: the dataset has {} samples on rank 0, but {} on rank {}", sizes[0],
                   sizes[rank], rank);
    }
  }
  return sizes[0];
}

}  // namespace

Loader::Loader(std::shared_ptr<const Dataset> dataset, SamplerOptions options, Device device,
               Group group)
    : dataset_(std::move(dataset)),
      sampler_(agreed_size(dataset_.get(), group), options),
      device_(device),
      group_(std::move(group)) {}

Batch Loader::load(std::int64_t step) {
  const Batch batch = dataset_->batch(sampler_.part(step, group_.rank(), group_.size()));
  return {batch.inputs.to(device_), batch.targets.to(device_), batch.size};
}

}  // namespace lockstep::train
