#include <algorithm>
#include <cctype>
#include <map>
#include <utility>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/idx.h>
#include <lockstep/train/mnist.h>

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;
using detail::fail;

class LabelledImages final : public Dataset {
 public:
  LabelledImages(Array images, std::vector<std::int64_t> labels)
      : images_(std::move(images)), labels_(std::move(labels)) {}

  std::int64_t size() const override { return std::ssize(labels_); }

  Batch batch(std::span<const std::int64_t> indices) const override {
    const std::int64_t count = std::ssize(indices);
    const std::int64_t pixels = images_.size(1) * images_.size(2);
    const Array inputs = Array::empty({count, 1, images_.size(1), images_.size(2)});
    const Array targets = Array::empty({count}, Dtype::int64);
    auto* input = inputs.data<float>();
    auto* target = targets.data<std::int64_t>();
    for (const std::int64_t index : indices) {
      if (index < 0 || index >= size()) fail("Dataset: no sample {} among {}", index, size());
      const auto* image = images_.data<std::uint8_t>() + index * pixels;
      input = std::transform(image, image + pixels, input, [](float pixel) { return pixel / 255; });
      *target++ = labels_[index];
    }
    return {Tensor(inputs), Tensor(targets), count};
  }

 private:
  Array images_;
  std::vector<std::int64_t> labels_;
};

/// One spelling for "train-images.idx3-ubyte", "train_images_idx3_ubyte.gz" and the like.
std::string plain_name(const fs::path& path) {
  std::string name = path.filename();
  for (char& letter : name) {
    const bool separates = letter == '.' || letter == '_';
    letter = separates ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return name.ends_with("-gz") ? name.substr(0, name.size() - 3) : name;
}

/// Finds the one file of a split whose name ends in `kind`, such as "images-idx3-ubyte".
fs::path find_file(const fs::path& folder, Split split, const std::string& kind) {
  const std::string usual = (split == Split::train ? "train-" : "t10k-") + kind;
  const auto fits = [&](const std::string& name) {
    const bool hidden = name.starts_with('-');
    return !hidden &&
           (name.ends_with(usual) || (split == Split::test && name.ends_with("test-" + kind)));
  };

  // Each file by its plain name, since a folder often holds it both packed and unpacked.
  std::map<std::string, fs::path> found;
  std::error_code problem;
  for (fs::recursive_directory_iterator entry(folder, problem), end; entry != end;
       entry.increment(problem)) {
    const std::string name = plain_name(*entry);
    if (std::error_code ignored; entry->is_directory(ignored)) {
      // torchvision keeps the files in raw/, and some archives put each in a folder of its name.
      if (name != "raw" && !fits(name)) entry.disable_recursion_pending();
    } else if (fits(name) && (!found.contains(name) || entry->path() < found[name])) {
      found[name] = *entry;
    }
  }

  if (problem) fail("{}: cannot read the data folder: {}", folder.string(), problem.message());
  if (found.empty()) fail("{}: there is no {} here, with or without .gz", folder.string(), usual);
  if (found.size() > 1) {
    fail("{}: both {} and {} could be meant; keep each data set in a folder of its own",
         folder.string(), found.begin()->second.filename().string(),
         found.rbegin()->second.filename().string());
  }
  return found.begin()->second;
}

Array load_images(const fs::path& path, const MnistOptions& options) {
  Array images = load_idx(path);
  if (images.dtype() != Dtype::uint8 || images.dim() != 3 || images.size(1) != options.height ||
      images.size(2) != options.width) {
    fail("{}: expected uint8 images of shape [N, {}, {}], but it holds {} {}", path.string(),
         options.height, options.width, images.dtype(), images.shape());
  }
  if (images.size(0) == 0) fail("{}: it holds no images", path.string());
  return images;
}

std::vector<std::int64_t> load_labels(const fs::path& path, std::int64_t classes) {
  const Array array = load_idx(path);
  if (is_floating(array.dtype()) || array.dim() != 1) {
    fail("{}: expected integer labels of shape [N], but it holds {} {}", path.string(),
         array.dtype(), array.shape());
  }
  std::vector<std::int64_t> labels = array.to_vector<std::int64_t>();
  for (std::size_t index = 0; index < labels.size(); ++index) {
    if (labels[index] < 0 || labels[index] >= classes) {
      fail("{}: sample {} has the label {}, but the classes are 0 to {}", path.string(), index,
           labels[index], classes - 1);
    }
  }
  return labels;
}

}  // namespace

std::shared_ptr<Dataset> load_mnist(const fs::path& folder, Split split, MnistOptions options) {
  const fs::path images_path = find_file(folder, split, "images-idx3-ubyte");
  const fs::path labels_path = find_file(folder, split, "labels-idx1-ubyte");
  Array images = load_images(images_path, options);
  std::vector<std::int64_t> labels = load_labels(labels_path, options.classes);
  if (images.size(0) != std::ssize(labels)) {
    fail("{}: it holds {} images, but {} holds {} labels", images_path.string(), images.size(0),
         labels_path.string(), labels.size());
  }
  return std::make_shared<LabelledImages>(std::move(images), std::move(labels));
}

}  // namespace lockstep::train
