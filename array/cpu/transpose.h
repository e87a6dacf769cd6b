// The transpose of a matrix, by shuffles in registers.
#pragma once

#include <cstdint>

namespace lockstep::detail::cpu {

/// [rows, columns] becomes [columns, rows]. Rows are contiguous and a pitch apart, and the two do
/// not overlap. T is float or double, and its bits are only moved.
template <class T>
void transpose(const T* from, std::int64_t from_pitch, T* to, std::int64_t to_pitch,
               std::int64_t rows, std::int64_t columns);

}  // namespace lockstep::detail::cpu
