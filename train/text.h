// Datasets for language models. Their files are mapped into memory and may be larger than that.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include <lockstep/train/dataset.h>

namespace lockstep::train {

/// A file's bytes, cut into windows of `length` that do not overlap. The last tenth of the windows
/// are the test split. A batch's inputs are int64 [N, length], and its targets the bytes one later.
std::shared_ptr<Dataset> load_text(const std::filesystem::path& file, Split, std::int64_t length);

struct TokenOptions {
  /// 16 or 32, for a file of bare unsigned little-endian ids. An npy file says so itself.
  std::optional<int> bits;
  /// If given, a batch that holds this id or a higher one is refused.
  std::optional<std::int64_t> vocabulary;
};

/// As load_text(), for a file of token ids.
std::shared_ptr<Dataset> load_tokens(const std::filesystem::path& file, Split, std::int64_t length,
                                     TokenOptions = {});

}  // namespace lockstep::train
