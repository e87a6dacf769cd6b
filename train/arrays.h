// Datasets whose samples are the rows of arrays.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/array/files/stored_array.h>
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

/// Each batch has the rows of each array under its name, as in
/// `{{"inputs", open_array("fields.h5", "a")}, {"targets", open_array("fields.h5", "u")}}`.
std::shared_ptr<Dataset> make_stored_dataset(std::map<std::string, StoredArray>, BatchDtypes = {});

}  // namespace lockstep::train
