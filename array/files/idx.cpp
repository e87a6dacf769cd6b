// IDX: two zero bytes, a code for the type, the number of dimensions, then 32-bit sizes and the
// elements, all big-endian.
#include <endian.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>
#include <tuple>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/formats.h>
#include <lockstep/array/files/idx.h>

namespace lockstep::detail {
namespace {

/// The contents of a file, unpacked if it is gzipped.
class Contents {
 public:
  explicit Contents(InputFile file)
      : file_size_(file.remaining()), stream_(gzdopen(file.descriptor().number(), "rb"), gzclose) {
    if (!stream_) throw std::bad_alloc();
    file.descriptor().release();
    gzbuffer(stream_.get(), 1 << 16);
  }

  void read(void* destination, std::size_t count, std::string_view what) {
    const std::size_t got = read_some(destination, count);
    if (got < count) fail_cut_off(what, count, got);
  }

  /// Gzip does not say how much it holds, so the memory grows only as the bytes really come.
  Array read_bytes(std::uint64_t count, std::string_view what) {
    if (gzdirect(stream_.get()) != 0 && count > file_size_ - consumed_) {
      fail_cut_off(what, count, file_size_ - consumed_);
    }
    std::unique_ptr<char, decltype(&std::free)> memory(nullptr, std::free);
    for (std::uint64_t done = 0; done < count;) {
      const std::uint64_t size = std::min<std::uint64_t>(count, 2 * done + (1 << 20));
      // realloc moves large blocks by remapping them, so the data is never held twice.
      void* const grown = std::realloc(memory.get(), size);
      if (grown == nullptr)
        fail("there is not enough memory for {}, which takes {} bytes", what, count);
      std::ignore = memory.release();  // realloc has taken it.
      memory.reset(static_cast<char*>(grown));
      done += read_some(memory.get() + done, size - done);
      if (done < size) fail_cut_off(what, count, done);
    }
    char* const data = memory.get();
    return Array::wrap(data, {static_cast<std::int64_t>(count)}, Dtype::uint8, std::move(memory));
  }

  /// Reading to the end also makes zlib check the checksum.
  void require_end(std::string_view what) {
    if (char extra = 0; read_some(&extra, 1) != 0) fail("there are more bytes after {}", what);
    if (status() == Z_BUF_ERROR) fail("the file is cut off: the end of its gzip data is missing");
  }

 private:
  std::size_t read_some(void* destination, std::size_t count) {
    const std::size_t got = gzfread(destination, 1, count, stream_.get());
    if (status() == Z_ERRNO) fail_with_errno("read");
    if (status() != Z_OK && status() != Z_BUF_ERROR) fail("the gzip data is damaged");
    consumed_ += got;
    return got;
  }

  int status() const {
    int code = Z_OK;
    gzerror(stream_.get(), &code);
    return code;
  }

  std::uint64_t file_size_;
  std::uint64_t consumed_ = 0;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> stream_;
};

StoredType type_with_code(unsigned char code) {
  switch (code) {
    case 0x08:
      return {Dtype::uint8};
    case 0x09:
      return stored_int8;
    case 0x0b:
      return stored_int16;
    case 0x0c:
      return {Dtype::int32};
    case 0x0d:
      return {Dtype::float32};
    case 0x0e:
      return {Dtype::float64};
    default:
      fail("0x{:02x} is not an element type of IDX", code);
  }
}

Array read_idx(Contents contents) {
  std::array<char, 4> magic{};
  contents.read(magic.data(), magic.size(), "the header");
  if (magic[0] != 0 || magic[1] != 0) {
    const std::string_view start(magic.data(), magic.size());
    refuse_known_impostors(start, "an IDX file");
    fail("this is not an IDX file: it starts with '{}', not with two zeros", printable(start));
  }
  StoredType type = type_with_code(magic[2]);
  type.big_endian = true;

  Shape shape;
  for (int dim = 0; dim < static_cast<unsigned char>(magic[3]); ++dim) {
    std::uint32_t size = 0;
    contents.read(&size, sizeof size, "a size in the header");
    append_size(shape, be32toh(size));
  }

  const std::string what = fmt::format("data of shape {}", shape);
  const Array bytes = contents.read_bytes(stored_bytes(shape, type), what);
  contents.require_end(what);
  return decode(bytes, shape, type);
}

}  // namespace
}  // namespace lockstep::detail

namespace lockstep {

Array load_idx(const std::filesystem::path& path) {
  return detail::naming_file(
      path, [&] { return detail::read_idx(detail::Contents(detail::InputFile(path))); });
}

}  // namespace lockstep
