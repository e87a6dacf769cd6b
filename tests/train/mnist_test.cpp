#include <lockstep/train/mnist.h>

#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

using Indices = std::vector<std::int64_t>;

std::string idx(std::initializer_list<char> sizes, const std::string& data) {
  std::string bytes{0, 0, 8, static_cast<char>(sizes.size())};
  for (const char size : sizes) bytes += {0, 0, 0, size};
  return bytes + data;
}

std::string three_images() { return idx({3, 1, 2}, {0, 51, 102, 1, '\xff', 3}); }
std::string three_labels() { return idx({3}, {7, 8, 9}); }

struct Folder : test::Scratch {
  explicit Folder(const std::string& images = "train-images-idx3-ubyte",
                  const std::string& labels = "train-labels-idx1-ubyte") {
    write(images, three_images());
    write(labels, three_labels());
  }

  auto load(Split split = Split::train) const {
    return load_mnist(path(), split, {.height = 1, .width = 2});
  }
};

TEST(Mnist, ABatchHasScaledPixelsAndTheirLabels) {
  const auto data = Folder().load();
  const Batch batch = data->batch(Indices{2, 0});
  EXPECT_EQ(batch.size, 2);
  EXPECT_EQ(batch.inputs.shape(), (Shape{2, 1, 1, 2}));
  EXPECT_EQ(batch.inputs.to_vector<float>(), (std::vector<float>{1, 3.0F / 255, 0, 0.2F}));
  EXPECT_EQ(batch.targets.dtype(), Dtype::int64);
  EXPECT_EQ(batch.targets.to_vector<std::int64_t>(), (Indices{9, 7}));
  EXPECT_EQ(data->batch({}).inputs.shape(), (Shape{0, 1, 1, 2}));
  EXPECT_ERROR(data->batch(Indices{3}), "no sample 3");
}

TEST(Mnist, FindsTheFilesUnderTheirUsualNames) {
  for (const auto& [images, labels] : std::vector<std::pair<std::string, std::string>>{
           {"t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"},
           {"t10k-images.idx3-ubyte", "T10K-LABELS.IDX1-UBYTE"},
           {"raw/t10k-images-idx3-ubyte", "raw/t10k_labels_idx1_ubyte.gz"},
           {"t10k-images-idx3-ubyte/t10k-images.idx3-ubyte", "t10k-labels-idx1-ubyte"},
           {"emnist-digits-test-images-idx3-ubyte", "emnist-digits-test-labels-idx1-ubyte"}}) {
    EXPECT_EQ(Folder(images, labels).load(Split::test)->size(), 3) << images;
  }
}

TEST(Mnist, PassesOverWhatLiesBesideTheFiles) {
  const Folder folder;
  for (const char* name : {"train-images-idx3-ubyte.gz", "._train-images-idx3-ubyte",
                           "old/my-train-images-idx3-ubyte", "train-images-idx3-ubyte.gz.part"}) {
    folder.write(name, "not to be read");
  }
  EXPECT_EQ(folder.load()->size(), 3);
}

TEST(Mnist, RefusesAFolderWithNoSetOrSeveral) {
  const Folder folder;
  EXPECT_ERROR(load_mnist(folder / "absent", Split::train), "absent", "No such file");
  EXPECT_ERROR(load_mnist(folder / "train-images-idx3-ubyte", Split::train), "Not a directory");
  EXPECT_ERROR(folder.load(Split::test), folder.path().string(), "no t10k-images-idx3-ubyte");
  folder.write("other-train-images-idx3-ubyte", three_images());
  EXPECT_ERROR(folder.load(), "both other-train-images-idx3-ubyte and train-images-idx3-ubyte");
}

TEST(Mnist, RefusesDataThatTheModelCannotTake) {
  const auto load_with = [](const char* name, const std::string& bytes) {
    const Folder folder;
    folder.write(name, bytes);
    folder.load();
  };
  const char* const images = "train-images-idx3-ubyte";
  const char* const labels = "train-labels-idx1-ubyte";
  EXPECT_ERROR(load_with(images, three_labels()), images, "[N, 1, 2]", "uint8 [3]");
  EXPECT_ERROR(load_with(images, idx({3, 2, 1}, "abcdef")), images, "[3, 2, 1]");
  EXPECT_ERROR(load_with(images, idx({0, 1, 2}, "")), images, "no images");
  EXPECT_ERROR(load_with(labels, three_images()), labels, "shape [N]");
  EXPECT_ERROR(load_with(labels, idx({3}, {1, 10, 2})), labels, "sample 1", "label 10", "0 to 9");
  EXPECT_ERROR(load_with(labels, idx({2}, {1, 2})), "3 images", "2 labels");
}

}  // namespace
}  // namespace lockstep::train
