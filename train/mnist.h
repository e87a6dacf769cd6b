#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include <lockstep/train/dataset.h>

namespace lockstep::train {

/// What the model expects. Other data is refused when it is loaded, by the name of its file.
struct MnistOptions {
  std::int64_t height = 28;
  std::int64_t width = 28;
  std::int64_t classes = 10;
};

/// One split of a folder of IDX files that are named as MNIST's are. The pixels are kept as bytes.
/// A batch has them divided by 255, as float32 [N, 1, height, width], and the labels as int64 [N].
std::shared_ptr<Dataset> load_mnist(const std::filesystem::path& folder, Split, MnistOptions = {});

}  // namespace lockstep::train
