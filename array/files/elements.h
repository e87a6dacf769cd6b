// Between the elements that a file holds and those of an Array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <lockstep/array/array.h>
#include <lockstep/base/file.h>

namespace lockstep::detail {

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

/// Cannot overflow for a shape that append_size() built.
std::uint64_t stored_bytes(const Shape&, StoredType);

/// The array that these stored bytes mean. It may reuse their memory.
Array decode(const Array& bytes, const Shape&, StoredType);

/// The row-major array that Fortran-order elements mean, once decoded with their shape reversed.
Array reverse_dimensions(const Array&);

Array read_elements(InputFile&, const Shape&, StoredType);
/// Row-major and little-endian, whatever the array's strides and device.
void write_elements(AtomicFile&, const Array&);

}  // namespace lockstep::detail
