#include <algorithm>
#include <numeric>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/decoders.h>
#include <lockstep/array/files/formats.h>

namespace lockstep {
namespace detail {
namespace {

class HeldRows final : public RowSource {
 public:
  explicit HeldRows(const Array& array) : array_(array.to(Device()).contiguous()) {}

  Shape shape() const override { return array_.shape(); }
  Dtype dtype() const override { return array_.dtype(); }

  Array rows(std::span<const std::int64_t> indices) const override {
    if (array_.dim() == 0) return array_.clone();
    Array result = Array::empty(shape().with(0, std::ssize(indices)), array_.dtype());
    const auto row_bytes = static_cast<std::int64_t>(shape().erased(0).numel() * size_of(dtype()));
    char* out = result.data<char>();
    for (const std::int64_t index : indices) {
      out = std::copy_n(array_.data<char>() + index * row_bytes, row_bytes, out);
    }
    return result;
  }

 private:
  Array array_;
};

class MappedRows final : public RowSource {
 public:
  MappedRows(MappedArray array, Dtype dtype) : array_(std::move(array)), dtype_(dtype) {}

  Shape shape() const override { return array_.shape(); }
  Dtype dtype() const override { return dtype_; }
  Array rows(std::span<const std::int64_t> indices) const override { return array_.rows(indices); }

 private:
  MappedArray array_;
  Dtype dtype_;
};

[[noreturn]] void refuse_name(const std::string& name, const std::vector<std::string>& present) {
  constexpr std::size_t most_listed = 20;
  std::string names;
  for (const std::string& each : std::span(present).first(std::min(present.size(), most_listed))) {
    names += fmt::format("{}'{}'", names.empty() ? "" : ", ", printable(each));
  }
  if (present.size() > most_listed)
    names += fmt::format(" and {} more", present.size() - most_listed);
  fail("{}. It has {}",
       name.empty() ? "the name of an array is needed" : fmt::format("it has no array '{}'", name),
       names.empty() ? "none" : names);
}

std::shared_ptr<RowSource> open_in_npz(const std::filesystem::path& path, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& [each, array] :
       read_npz(path, [&](const std::string& found) { return found == name; })) {
    if (array.defined()) return std::make_shared<HeldRows>(array);
    names.push_back(each);
  }
  refuse_name(name, names);
}

std::shared_ptr<RowSource> open_in_hdf5(const std::filesystem::path& path,
                                        const std::string& name) {
  const auto& hdf5 = decoder<Hdf5Decoder>();
  std::shared_ptr<RowSource> source = hdf5.open(path, name);
  if (!source) refuse_name(name, hdf5.list(path));
  return source;
}

/// An HDF5 file may start with a block of the user's, of 512 bytes or a power of two above, as
/// MATLAB's do.
bool is_hdf5(std::string_view start) {
  for (std::size_t at = 0; at < start.size(); at = std::max<std::size_t>(2 * at, 512)) {
    if (start.substr(at).starts_with("\x89HDF\r\n\x1a\n")) return true;
  }
  return false;
}

}  // namespace

StoredArray held_rows(std::string origin, const Array& array) {
  return {std::move(origin), std::make_shared<HeldRows>(array)};
}

StoredArray mapped_npy_rows(const std::filesystem::path& path) {
  return naming_file(path, [&]() -> StoredArray {
    InputFile file(path);
    const NpyHeader header = read_npy_header(file);
    if (header.shape.empty()) return held_rows(path, read_elements(file, {}, header.type));
    return {path, std::make_shared<MappedRows>(MappedArray(path, std::move(file), header),
                                               header.type.dtype)};
  });
}

}  // namespace detail

Shape StoredArray::shape() const { return source_->shape(); }
Dtype StoredArray::dtype() const { return source_->dtype(); }

Array StoredArray::rows(std::span<const std::int64_t> indices) const {
  detail::naming_file(origin_, [&] {
    if (shape().empty()) detail::fail("a single number has no rows");
    for (const std::int64_t index : indices) {
      if (index < 0 || index >= shape()[0]) detail::fail("shape {} has no row {}", shape(), index);
    }
    detail::require_memory_for(shape().with(0, std::ssize(indices)), dtype());
  });
  return source_->rows(indices);
}

Array StoredArray::read() const {
  if (shape().numel() == 0) return Array::empty(shape(), dtype());
  detail::naming_file(origin_, [&] { detail::require_memory_for(shape(), dtype()); });
  std::vector<std::int64_t> all(shape().empty() ? 1 : shape()[0]);
  std::iota(all.begin(), all.end(), 0);
  return source_->rows(all);
}

StoredArray open_array(const std::filesystem::path& path, const std::string& name) {
  using namespace detail;
  const std::string start = naming_file(path, [&] { return file_contents(path, (1 << 16) + 8); });
  if (start.starts_with(npy_magic) && name.empty()) return mapped_npy_rows(path);
  return naming_file(path, [&]() -> StoredArray {
    const std::string origin = fmt::format("{}, '{}'", path.string(), name);
    if (start.starts_with("PK")) return {origin, open_in_npz(path, name)};
    if (is_hdf5(start)) return {origin, open_in_hdf5(path, name)};
    if (start.starts_with(npy_magic))
      fail("an npy file holds one array with no name, so it has no '{}'", name);
    if (start.starts_with("CDF")) fail("this is NetCDF-3. Convert it with: nccopy -k nc4 OLD NEW");
    refuse_known_impostors(start, "an npy, npz or HDF5 file");
    fail("this is not an npy, npz or HDF5 file: it starts with '{}'",
         printable(start.substr(0, 8)));
  });
}

}  // namespace lockstep
