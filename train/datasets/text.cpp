#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/array/files/formats.h>
#include <lockstep/train/text.h>

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;
using detail::fail;

class TokenWindows final : public Dataset {
 public:
  TokenWindows(detail::MappedArray tokens, std::string_view unit, Split split, std::int64_t length,
               std::optional<std::int64_t> vocabulary)
      : tokens_(std::move(tokens)),
        length_(length),
        vocabulary_(vocabulary.value_or(std::numeric_limits<std::int64_t>::max())) {
    const std::int64_t count = tokens_.shape()[0];
    const std::int64_t windows = (count - 1) / length;
    if (windows < 2) {
      fail("its {} {} are too few: one window to train on and one to test on need {}", count, unit,
           2 * static_cast<std::uint64_t>(length) + 1);
    }
    const std::int64_t held_out = std::max<std::int64_t>(windows / 10, 1);
    first_window_ = split == Split::train ? 0 : windows - held_out;
    size_ = split == Split::train ? windows - held_out : held_out;
  }

  std::int64_t size() const override { return size_; }

  Batch batch(std::span<const std::int64_t> indices) const override {
    std::vector<std::int64_t> starts;
    for (const std::int64_t index : indices) {
      if (index < 0 || index >= size()) fail("Dataset: no sample {} among {}", index, size());
      starts.push_back((first_window_ + index) * length_);
    }
    const Array windows = tokens_.rows(starts, length_ + 1)
                              .to(Dtype::int64)
                              .reshape({std::ssize(starts), length_ + 1});
    require_known_ids(windows, starts);
    // Cloned, since the slices of a single window would overlap.
    return {Tensor(windows.slice(1, 0, length_).clone()),
            Tensor(windows.slice(1, 1, length_ + 1).clone()), std::ssize(indices)};
  }

 private:
  void require_known_ids(const Array& windows, std::span<const std::int64_t> starts) const {
    const auto* id = windows.data<std::int64_t>();
    for (const std::int64_t start : starts) {
      for (std::int64_t place = start; place <= start + length_; ++place, ++id) {
        if (*id >= 0 && *id < vocabulary_) continue;
        fail("{}: token {} has the id {}, {}", tokens_.path().string(), place, *id,
             *id < 0 ? "which is negative"
                     : fmt::format("but the vocabulary ends at {}", vocabulary_ - 1));
      }
    }
  }

  detail::MappedArray tokens_;
  std::int64_t length_;
  std::int64_t vocabulary_;
  std::int64_t first_window_ = 0;
  std::int64_t size_ = 0;
};

/// Any bytes can be trained on, so only a format that announces itself is known to be a mistake.
void refuse_other_formats(const fs::path& path) {
  using namespace std::string_view_literals;
  struct Signature {
    std::size_t offset;
    std::string_view bytes;
    const char* kind;
  };
  static constexpr auto signatures = std::to_array<Signature>({
      {0, "\x1f\x8b", "gzipped data"},
      {0, "PK\x03\x04", "a zip archive (as .npz, .pt and .docx files are)"},
      {4, "1AY&SY", "bzip2 data"},
      {0, "\xfd\x37zXZ", "xz data"},
      {0, "\x28\xb5\x2f\xfd", "Zstandard data"},
      {0, "7z\xbc\xaf", "a 7z archive"},
      {257, "ustar\0"sv, "a tar archive"},
      {257, "ustar  \0"sv, "a tar archive"},
      {0, detail::npy_magic, "an npy file"},
      {4, "\0\0\0\0{\""sv, "a safetensors file"},
      {0, "\0\0\x08\x01"sv, "an IDX file"},
      {0, "\0\0\x08\x03"sv, "an IDX file"},
      {0, "\x89HDF", "an HDF5 file"},
      {0, "PAR1\x15", "a Parquet file"},
      {0, "%PDF-", "a PDF"},
      {0, "version https://git-lfs", "a Git LFS pointer"},
  });
  const std::string start = detail::file_contents(path, 512);
  for (const auto& [offset, bytes, kind] : signatures) {
    if (offset < start.size() && start.compare(offset, bytes.size(), bytes) == 0) {
      fail("this looks like {}, not text; unpack or convert it first", kind);
    }
  }
}

detail::MappedArray map_bare_ids(const fs::path& path, detail::StoredType type) {
  detail::InputFile file(path);
  if (file.remaining() % type.size != 0) {
    fail("its {} bytes are no whole number of {}-bit ids: it is cut off, or of another kind",
         file.remaining(), 8 * type.size);
  }
  const Shape shape{static_cast<std::int64_t>(file.remaining() / type.size)};
  return {path, std::move(file), {.type = type, .shape = shape}};
}

detail::MappedArray map_npy_ids(const fs::path& path) {
  detail::InputFile file(path);
  const auto [type, fortran_order, shape] = detail::read_npy_header(file);
  // Tokenizers give one text as [1, N].
  const bool is_sequence = std::ranges::count(shape, 1) + 1 >= std::ssize(shape);
  if (!is_sequence || is_floating(type.dtype) || type.dtype == Dtype::boolean) {
    fail("expected integer ids of shape [N], but it holds {} {}", type.dtype, shape);
  }
  return {path, std::move(file), {.type = type, .shape = {shape.numel()}}};
}

detail::MappedArray map_ids(const fs::path& path, std::optional<int> bits) {
  const std::string start = detail::file_contents(path, 8);
  if (start.starts_with(detail::npy_magic) || path.extension() == ".npy") return map_npy_ids(path);
  // "<!" alone does not show a web page, since those two bytes are also a likely id.
  if (!start.starts_with("<!") || start.starts_with("<!DOC") || start.starts_with("<!doc")) {
    detail::refuse_known_impostors(start, "token ids");
  }
  if (!bits) fail("this is not an npy file, so say whether its ids have 16 or 32 `bits`");
  return map_bare_ids(path, bits == 16 ? detail::stored_uint16 : detail::stored_uint32);
}

}  // namespace

std::shared_ptr<Dataset> load_text(const fs::path& file, Split split, std::int64_t length) {
  if (length < 1) fail("load_text: the length of a window must be positive, not {}", length);
  return detail::naming_file(file, [&] {
    refuse_other_formats(file);
    return std::make_shared<TokenWindows>(map_bare_ids(file, {Dtype::uint8}), "bytes", split,
                                          length, std::nullopt);
  });
}

std::shared_ptr<Dataset> load_tokens(const fs::path& file, Split split, std::int64_t length,
                                     TokenOptions options) {
  const auto [bits, vocabulary] = options;
  if (length < 1) fail("load_tokens: the length of a window must be positive, not {}", length);
  if (bits && bits != 16 && bits != 32) fail("load_tokens: ids have 16 or 32 bits, not {}", *bits);
  if (vocabulary && vocabulary < 1) fail("load_tokens: a vocabulary of {} is empty", *vocabulary);
  return detail::naming_file(file, [&] {
    return std::make_shared<TokenWindows>(map_ids(file, options.bits), "tokens", split, length,
                                          options.vocabulary);
  });
}

}  // namespace lockstep::train
