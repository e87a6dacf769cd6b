#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include <lockstep/train/dataset.h>

namespace lockstep::train {

/// A file's bytes, cut into windows of `length` that do not overlap. The last tenth of the windows
/// are the test split. A batch's inputs are int64 [N, length], and its targets the bytes one later.
std::shared_ptr<Dataset> load_text(const std::filesystem::path& file, Split, std::int64_t length);

}  // namespace lockstep::train
