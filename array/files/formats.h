// What the file formats share, and the parts of them that the library's other layers read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/base/file.h>

namespace lockstep::detail {

// ---- between the elements that a file holds and those of an Array -------------------------------

/// How a file holds one element, and the dtype that it is loaded as.
struct StoredType {
  Dtype dtype = Dtype::uint8;
  std::size_t size = size_of(dtype);  ///< Smaller than the dtype's for an integer to be widened.
  bool is_signed = false;             ///< Matters only in widening.
  bool big_endian = false;

  bool is_widened() const { return size != size_of(dtype); }
};

constexpr StoredType stored_int8{.dtype = Dtype::int32, .size = 1, .is_signed = true};
constexpr StoredType stored_int16{.dtype = Dtype::int32, .size = 2, .is_signed = true};
constexpr StoredType stored_uint16{.dtype = Dtype::int32, .size = 2};
constexpr StoredType stored_uint32{.dtype = Dtype::int64, .size = 4};

/// Refuses a file whose first bytes show what was passed by mistake, such as a web page.
void refuse_known_impostors(std::string_view start, std::string_view wanted);

/// Adds a size read from a file to `shape`, unless no array could have the result.
void append_size(Shape& shape, std::uint64_t size);

/// Refuses an array that this machine could not hold. A compressed file can claim any size.
void require_memory_for(const Shape&, Dtype);

/// Cannot overflow for a shape that append_size() built.
std::uint64_t stored_bytes(const Shape&, StoredType);

/// The array that these stored bytes mean. It may reuse their memory.
Array decode(const Array& bytes, const Shape&, StoredType);

/// The row-major array that Fortran-order elements mean, once decoded with their shape reversed.
Array reverse_dimensions(const Array&);

/// `file` is an InputFile, or has its require() and read().
Array read_elements(auto& file, const Shape& shape, StoredType type) {
  const std::uint64_t count = stored_bytes(shape, type);
  const std::string what = "data of shape " + to_string(shape);
  file.require(count, what);
  require_memory_for(shape, type.dtype);
  const Array bytes = Array::empty({static_cast<std::int64_t>(count)}, Dtype::uint8);
  file.read(bytes.data(), count, what);
  return decode(bytes, shape, type);
}

/// Row-major and little-endian, whatever the array's strides and device.
void write_elements(AtomicFile&, const Array&);

// ---- headers ------------------------------------------------------------------------------------

constexpr std::string_view npy_magic = "\x93NUMPY";

struct NpyHeader {
  StoredType type;
  bool fortran_order = false;
  Shape shape;
};

/// Reads from the start of a file up to its elements.
NpyHeader read_npy_header(InputFile&);

struct SafetensorsHeader {
  struct Entry {
    std::string name;
    StoredType type;
    Shape shape;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };

  std::map<std::string, std::string> metadata;
  std::vector<Entry> entries;  ///< In the order of their data, which has no holes.

  std::uint64_t data_bytes() const { return entries.empty() ? 0 : entries.back().end; }
};

/// Checks all that can be wrong with the file, and leaves it at the start of the data.
SafetensorsHeader read_safetensors_header(InputFile&);
/// Orders the arrays as the reference writer does, which keeps each aligned to its element.
SafetensorsHeader lay_out_safetensors(const std::map<std::string, Array>&,
                                      const std::map<std::string, std::string>& metadata);
/// The bytes of a file before its data.
std::string encode_safetensors_header(const SafetensorsHeader&);

// ---- memory mapping -----------------------------------------------------------------------------

/// An array that stays in its file, which is mapped into memory and may be far larger than that.
/// Any number of threads may read it.
class MappedArray {
 public:
  /// The elements start where `file` has been read to. Errors here do not name the file yet.
  MappedArray(std::filesystem::path, InputFile file, const NpyHeader& layout);

  const std::filesystem::path& path() const { return path_; }
  Shape shape() const { return layout_.shape; }

  /// A copy of `run` rows from each of `starts` on, all stacked along dimension 0. They must exist.
  Array rows(std::span<const std::int64_t> starts, std::int64_t run = 1) const;

 private:
  void require_whole() const;

  std::filesystem::path path_;
  NpyHeader layout_;
  Descriptor descriptor_;
  std::uint64_t begin_ = 0;  ///< Where the elements start in the file, in bytes.
  std::uint64_t end_ = 0;
  std::shared_ptr<const char> mapping_;
};

}  // namespace lockstep::detail
