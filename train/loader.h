#pragma once

#include <cstdint>
#include <memory>

#include <lockstep/comm/group.h>
#include <lockstep/train/dataset.h>
#include <lockstep/train/sampler.h>

namespace lockstep::train {

/// Gives this rank its part of each batch.
class Loader {
 public:
  /// A collective, which refuses datasets whose sizes differ between the ranks.
  Loader(std::shared_ptr<const Dataset>, SamplerOptions, Device = {}, Group = Group::world());

  std::int64_t steps_per_epoch() const { return sampler_.steps_per_epoch(); }
  const Group& group() const { return group_; }

  /// Steps count on through the epochs. The part is empty where the ranks outnumber the samples.
  Batch load(std::int64_t step);

 private:
  std::shared_ptr<const Dataset> dataset_;
  Sampler sampler_;
  Device device_;
  Group group_;
};

}  // namespace lockstep::train
