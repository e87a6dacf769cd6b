#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>

#include <lockstep/array/files/formats.h>
#include <lockstep/array/files/image.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/train/core/samples.h>
#include <lockstep/train/images.h>

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;

/// What file managers, notebooks and archivers leave among a user's files.
bool is_hidden(const fs::path& path) {
  return path.filename().string().starts_with('.') || path.filename() == "__MACOSX";
}

/// Notes and labels may lie among the images. An image of another format is refused, since leaving
/// it out would change the data with no word.
bool is_image(const fs::path& path) {
  std::string suffix = path.extension();
  std::ranges::transform(suffix, suffix.begin(), [](unsigned char c) { return std::tolower(c); });
  const std::set<std::string_view> others{".avif", ".bmp", ".gif",  ".heic", ".pgm",
                                          ".ppm",  ".tif", ".tiff", ".webp"};
  if (others.contains(suffix))
    detail::fail("{}: only JPEG and PNG are read; convert this image", path.string());
  return suffix == ".jpg" || suffix == ".jpeg" || suffix == ".jfif" || suffix == ".png";
}

/// Sorted, since every rank must number the samples alike.
std::set<std::string> images_under(const fs::path& folder) {
  std::set<std::string> paths;
  for (fs::recursive_directory_iterator entry(folder,
                                              fs::directory_options::follow_directory_symlink);
       entry != fs::end(entry); ++entry) {
    if (is_hidden(*entry)) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory() && is_image(*entry)) {
      paths.insert(entry->path());
    }
  }
  return paths;
}

void require_valid(const ImageOptions& options) {
  constexpr std::int64_t longest_side = 1 << 14;
  if (options.crop < 1 || options.crop > options.resize || options.resize > longest_side) {
    detail::fail("ImageFolder: crop {} and resize {} must be in that order, from 1 to {}",
                 options.crop, options.resize, longest_side);
  }
  if (!std::ranges::all_of(options.deviation, [](double each) { return each > 0; })) {
    detail::fail("ImageFolder: each deviation must be positive");
  }
}

std::int64_t draw_below(std::int64_t end) { return randint(0, end, {}).item<std::int64_t>(); }

}  // namespace

ImageFolder::ImageFolder(const fs::path& folder, ImageOptions options)
    : options_(std::move(options)) {
  require_valid(options_);
  try {
    std::set<std::string> subfolders;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (entry.is_directory() && !is_hidden(entry)) subfolders.insert(entry.path().filename());
    }
    if (subfolders.empty())
      detail::fail("{}: it has no subfolders. Put the images of each class into one",
                   folder.string());
    const bool finds_classes = options_.classes.empty();
    if (finds_classes) options_.classes.assign(subfolders.begin(), subfolders.end());
    for (const std::string& name : subfolders) {
      const auto label = std::ranges::find(options_.classes, name) - options_.classes.begin();
      if (label == std::ssize(options_.classes))
        detail::fail("{}: it is not one of the {} classes", (folder / name).string(), label);
      const std::set<std::string> paths = images_under(folder / name);
      if (paths.empty() && finds_classes)
        detail::fail("{}: this class has no JPEG or PNG file; add some, or remove it",
                     (folder / name).string());
      for (const std::string& path : paths) files_.push_back({path, label});
    }
  } catch (const fs::filesystem_error& error) {
    detail::fail("{}: cannot list the folder: {}",
                 (error.path1().empty() ? folder : error.path1()).string(), error.code().message());
  }
  if (files_.empty()) detail::fail("{}: it has no JPEG or PNG file", folder.string());
}

/// Resized, cropped and flipped, with values from 0 to 255.
Tensor ImageFolder::prepared(const std::string& path) const {
  const Tensor pixels(load_image(path));
  const std::int64_t shorter = std::min(pixels.size(1), pixels.size(2));
  const std::vector size{pixels.size(1) * options_.resize / shorter,
                         pixels.size(2) * options_.resize / shorter};
  // The matrices of the filter are the largest arrays if the image is long and thin.
  detail::naming_file(path, [&] {
    detail::require_memory_for(
        {std::ranges::max(size), std::max({pixels.size(1), pixels.size(2), options_.resize})},
        Dtype::float64);
  });
  Tensor image = interpolate(pixels.to(Dtype::float32).unsqueeze(0),
                             {.size = size, .mode = options_.interpolation, .antialias = true})
                     .squeeze(0);
  for (const int dim : {1, 2}) {
    const std::int64_t spare = image.size(dim) - options_.crop;
    const auto centred = static_cast<std::int64_t>(std::nearbyint(static_cast<double>(spare) / 2));
    image =
        image.narrow(dim, options_.random_crop ? draw_below(spare + 1) : centred, options_.crop);
  }
  if (options_.random_flip && draw_below(2) == 1) image = image.flip(2);
  return clamp(image, 0, 255);  // A cubic filter overshoots.
}

Batch ImageFolder::batch(std::span<const std::int64_t> indices) const {
  detail::require_samples(indices, size());
  const std::int64_t count = std::ssize(indices);
  const Tensor images(Array::empty({count, 3, options_.crop, options_.crop}));
  std::vector<std::int64_t> labels;
  for (const std::int64_t index : indices) {
    images[labels.size()].copy_(prepared(files_[index].path));
    labels.push_back(files_[index].label);
  }
  const auto of_channels = [](const std::array<double, 3>& values) {
    return 255 * tensor({values.begin(), values.end()}, {3, 1, 1});
  };
  images.sub_(of_channels(options_.mean)).div_(of_channels(options_.deviation));
  return {images, Tensor(Array::from_vector(labels, {count})), count};
}

}  // namespace lockstep::train
