// The header of an npy file is a Python literal:
//
//   {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
#pragma once

#include <string>
#include <string_view>

#include <lockstep/array/files/elements.h>

namespace lockstep::detail {

constexpr std::string_view npy_magic = "\x93NUMPY";

struct NpyHeader {
  StoredType type;
  bool fortran_order = false;
  Shape shape;
};

/// Reads from the start of a file up to its elements.
NpyHeader read_npy_header(InputFile&);
NpyHeader parse_npy_header(std::string_view);
/// For row-major, little-endian data, and not yet padded.
std::string format_npy_header(const Shape&, Dtype);

}  // namespace lockstep::detail
