// Datasets whose samples a function makes one by one.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <lockstep/train/dataset.h>

namespace lockstep::train {

/// Joins one or more samples into the tensors of a batch. It may pad sequences, or merge graphs.
using Collate = std::function<NamedTensors(const std::vector<NamedTensors>& samples)>;

/// `sample` and `collate` follow the rules of Dataset::batch(). Without `collate`, the tensors of
/// each name are stacked, and must have one shape.
std::shared_ptr<Dataset> make_sample_dataset(std::int64_t size,
                                             std::function<NamedTensors(std::int64_t index)> sample,
                                             Collate collate = {});

}  // namespace lockstep::train
