#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include <lockstep/array/files/mapped_array.h>

namespace lockstep::detail {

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

/// To touch a page that the file has lost would kill the process, with no word on why.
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

  // Row-major data is one column of wide cells. Fortran order has a column for each element of a
  // row.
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
