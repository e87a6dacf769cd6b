#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <memory>
#include <span>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/files/formats.h>

namespace lockstep::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class Narrow, class Wide>
Array widen_from(const Array& bytes, const Shape& shape) {
  Array wide = Array::empty(shape, dtype_of<Wide>());
  std::copy_n(bytes.data<Narrow>(), shape.numel(), wide.data<Wide>());
  return wide;
}

Array widen(const Array& bytes, const Shape& shape, StoredType type) {
  if (type.size == 1) return widen_from<std::int8_t, std::int32_t>(bytes, shape);
  if (type.size == 4) return widen_from<std::uint32_t, std::int64_t>(bytes, shape);
  return type.is_signed ? widen_from<std::int16_t, std::int32_t>(bytes, shape)
                        : widen_from<std::uint16_t, std::int32_t>(bytes, shape);
}

/// Swaps the bytes of big-endian elements, and makes every boolean 0 or 1.
void make_native(const Array& elements, StoredType type) {
  const std::span bytes(elements.data<std::uint8_t>(), elements.nbytes());
  if (type.big_endian && type.size > 1) {
    for (std::size_t first = 0; first < bytes.size(); first += type.size) {
      std::ranges::reverse(bytes.subspan(first, type.size));
    }
  }
  if (type.dtype == Dtype::boolean) {
    for (std::uint8_t& byte : bytes) byte = byte != 0 ? 1 : 0;
  }
}

}  // namespace

void refuse_known_impostors(std::string_view start, std::string_view wanted) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> impostors{{
      {"\x89HDF", "an HDF5 file"},
      {"\x89PNG", "a PNG image"},
      {"\xff\xd8\xff\xe0", "a JPEG image"},
      {"PK\x03\x04", "a zip archive (as .npz and .pt files are)"},
      {"\x1f\x8b\x08", "gzipped data"},
      {"\x93NUM", "an npy file"},
      {"vers", "a Git LFS pointer"},
      {"<!", "a web page"},
      {"<htm", "a web page"},
  }};
  for (const auto& [magic, name] : impostors) {
    if (start.starts_with(magic) && name != wanted)
      fail("this looks like {}, not {}", name, wanted);
  }
}

void append_size(Shape& shape, std::uint64_t size) {
  if (shape.size() == Shape::max_size) fail("an array has more than {} dimensions", shape.size());
  // Sizes of 0 are passed over, since the strides of an empty array must not overflow either.
  std::uint64_t room = std::numeric_limits<std::int64_t>::max() / sizeof(double);
  for (const std::int64_t earlier : shape) room /= std::max<std::uint64_t>(earlier, 1);
  if (size > room) fail("a size of {} after the sizes {} is too large for any array", size, shape);
  shape.push_back(static_cast<std::int64_t>(size));
}

void require_memory_for(const Shape& shape, Dtype dtype) {
  const std::uint64_t memory =
      static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  if (const std::size_t bytes = checked_bytes(shape, dtype); bytes > memory) {
    fail("an array of shape {} takes {} MiB, but this machine has {} MiB", shape, bytes >> 20,
         memory >> 20);
  }
}

std::uint64_t stored_bytes(const Shape& shape, StoredType type) {
  return static_cast<std::uint64_t>(shape.numel()) * type.size;
}

Array decode(const Array& bytes, const Shape& shape, StoredType type) {
  if (shape.numel() == 0) return Array::empty(shape, type.dtype);
  make_native(bytes, type);
  if (type.is_widened()) return widen(bytes, shape, type);
  return Array::wrap(bytes.data(), shape, type.dtype, std::make_shared<Array>(bytes));
}

Array reverse_dimensions(const Array& array) {
  Shape backwards;
  for (int dim = array.dim() - 1; dim >= 0; --dim) backwards.push_back(dim);
  return array.permute(backwards).contiguous();
}

void write_elements(AtomicFile& file, const Array& array) {
  const Array packed = array.to(Device()).contiguous();
  file.write({packed.data<char>(), packed.nbytes()});
}

MappedArray::MappedArray(std::filesystem::path path, InputFile file, const NpyHeader& layout)
    : path_(std::move(path)), layout_(layout) {
  const std::uint64_t count = stored_bytes(layout.shape, layout.type);
  file.require(count, fmt::format("data of shape {}", layout.shape));
  descriptor_ = std::move(file.descriptor());
  begin_ = lseek(descriptor_.number(), 0, SEEK_CUR);
  end_ = begin_ + count;
  void* address = mmap(nullptr, end_, PROT_READ, MAP_SHARED, descriptor_.number(), 0);
  if (address == MAP_FAILED) fail_with_errno("map the file into memory");
  mapping_.reset(static_cast<char*>(address), [size = end_](char* start) { munmap(start, size); });
}

/// Touching a page beyond the end of a truncated file would raise SIGBUS, with no word on why.
void MappedArray::require_whole() const {
  struct stat status{};
  if (fstat(descriptor_.number(), &status) != 0) fail_with_errno("read");
  if (std::cmp_less(status.st_size, end_)) {
    fail("the file was cut from {} to {} bytes while in use", end_, status.st_size);
  }
}

Array MappedArray::rows(std::span<const std::int64_t> starts, std::int64_t run) const {
  naming_file(path_, [&] { require_whole(); });
  const auto& [type, fortran_order, whole] = layout_;
  Shape shape = whole.with(0, std::ssize(starts) * run);

  // A row is one contiguous cell in row-major data. In Fortran order each of its elements is a
  // cell, in a column of its own.
  const std::int64_t row_elements = whole.erased(0).numel();
  const std::int64_t columns = fortran_order ? row_elements : 1;
  const auto cell = static_cast<std::int64_t>(type.size) * (fortran_order ? 1 : row_elements);
  const Array bytes =
      Array::empty({static_cast<std::int64_t>(stored_bytes(shape, type))}, Dtype::uint8);
  char* out = bytes.data<char>();
  for (std::int64_t column = 0; column < columns; ++column) {
    const char* cells = mapping_.get() + begin_ + column * whole[0] * cell;
    for (const std::int64_t start : starts)
      out = std::copy_n(cells + start * cell, run * cell, out);
  }
  if (!fortran_order) return decode(bytes, shape, type);
  std::ranges::reverse(shape);
  return reverse_dimensions(decode(bytes, shape, type));
}

}  // namespace lockstep::detail
