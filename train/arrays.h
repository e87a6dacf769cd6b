// Datasets whose samples are the rows of two arrays.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include <lockstep/train/dataset.h>

namespace lockstep::train {

/// What each batch is converted to. By default integer targets become int64, and the rest stays.
struct BatchDtypes {
  std::optional<Dtype> inputs;
  std::optional<Dtype> targets;
};

/// Contiguous arrays on the CPU are shared, not copied, and must not change while it is in use.
std::shared_ptr<Dataset> make_dataset(const Array& inputs, const Array& targets, BatchDtypes = {});

/// Two npy files, which are mapped into memory and may be larger than that.
std::shared_ptr<Dataset> load_npy_dataset(const std::filesystem::path& inputs,
                                          const std::filesystem::path& targets, BatchDtypes = {});

}  // namespace lockstep::train
