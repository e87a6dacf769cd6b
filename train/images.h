// A dataset of images in folders, as torchvision's ImageFolder reads them.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/autograd/spatial.h>
#include <lockstep/train/dataset.h>

namespace lockstep::train {

/// The defaults are those of models that were trained on ImageNet.
struct ImageOptions {
  std::int64_t resize = 256;  ///< What the shorter side becomes, with antialiasing.
  std::int64_t crop = 224;    ///< The side of the square that is then cut out.
  bool random_crop = false;   ///< Cut it out anywhere, and not in the centre.
  bool random_flip = false;   ///< Mirror half of the images from left to right.
  std::array<double, 3> mean = {0.485, 0.456, 0.406};  ///< Of red, green and blue, from 0 to 1.
  std::array<double, 3> deviation = {0.229, 0.224, 0.225};
  InterpolationMode interpolation = InterpolationMode::linear;  ///< Or cubic.
  /// By default the subfolders, in order. Give a test set those of the training set, so that the
  /// numbers agree even if it lacks a class.
  std::vector<std::string> classes = {};
};

/// JPEG and PNG files, at any depth in a subfolder for each class. A batch's inputs are float32
/// [n, 3, crop, crop], and its targets are the numbers of the classes.
class ImageFolder final : public Dataset {
 public:
  /// Lists the files. Each is decoded when it is needed.
  explicit ImageFolder(const std::filesystem::path& folder, ImageOptions = {});

  const std::vector<std::string>& classes() const { return options_.classes; }
  std::int64_t size() const override { return static_cast<std::int64_t>(files_.size()); }
  Batch batch(std::span<const std::int64_t> indices) const override;

 private:
  struct File {
    std::string path;
    std::int64_t label;
  };

  Tensor prepared(const std::string& path) const;

  ImageOptions options_;
  std::vector<File> files_;
};

}  // namespace lockstep::train
