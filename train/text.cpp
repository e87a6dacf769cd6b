#include <algorithm>
#include <string>
#include <utility>

#include <lockstep/array/files/file.h>
#include <lockstep/train/text.h>

namespace lockstep::train {
namespace {

using detail::fail;

class TextWindows final : public Dataset {
 public:
  TextWindows(std::string text, std::int64_t length) : text_(std::move(text)), length_(length) {}

  std::int64_t size() const override { return (std::ssize(text_) - 1) / length_; }

  Batch batch(std::span<const std::int64_t> indices) const override {
    const Array windows = Array::empty({std::ssize(indices), length_ + 1}, Dtype::int64);
    auto* id = windows.data<std::int64_t>();
    for (const std::int64_t index : indices) {
      if (index < 0 || index >= size()) fail("Dataset: no sample {} among {}", index, size());
      id = std::copy_n(reinterpret_cast<const std::uint8_t*>(&text_[index * length_]), length_ + 1,
                       id);
    }
    return {Tensor(windows.slice(1, 0, length_).contiguous()),
            Tensor(windows.slice(1, 1, length_ + 1).contiguous()), std::ssize(indices)};
  }

 private:
  std::string text_;
  std::int64_t length_;
};

}  // namespace

std::shared_ptr<Dataset> load_text(const std::filesystem::path& file, Split split,
                                   std::int64_t length) {
  if (length < 1) fail("load_text: the length of a window must be positive, not {}", length);
  return detail::naming_file(file, [&] {
    detail::InputFile input(file);
    const std::string text = input.read_text(input.remaining(), "the text");
    if (text.starts_with("\x1f\x8b")) fail("it is gzipped, not text; unpack it first");
    const std::int64_t windows = (std::ssize(text) - 1) / length;
    if (windows < 2) {
      fail("its {} bytes are too few: one window to train on and one to test on need {}",
           text.size(), 2 * length + 1);
    }
    const auto border = (windows - std::max<std::int64_t>(windows / 10, 1)) * length;
    return std::make_shared<TextWindows>(
        split == Split::train ? text.substr(0, border + 1) : text.substr(border), length);
  });
}

}  // namespace lockstep::train
