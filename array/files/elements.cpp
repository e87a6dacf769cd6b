#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <memory>
#include <span>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/elements.h>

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
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> impostors{{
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

Array read_elements(InputFile& file, const Shape& shape, StoredType type) {
  const std::uint64_t count = stored_bytes(shape, type);
  const std::string what = fmt::format("data of shape {}", shape);
  file.require(count, what);
  const Array bytes = Array::empty({static_cast<std::int64_t>(count)}, Dtype::uint8);
  file.read(bytes.data(), count, what);
  return decode(bytes, shape, type);
}

void write_elements(AtomicFile& file, const Array& array) {
  const Array packed = array.to(Device()).contiguous();
  file.write({packed.data<char>(), packed.nbytes()});
}

}  // namespace lockstep::detail
