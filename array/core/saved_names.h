// State that is stored by the position of its parameter is saved with the parameters' names, so
// that it finds them again after their order has changed.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <lockstep/array/array.h>

namespace lockstep::detail {

/// The array of a state that holds the names. A state may lack it.
constexpr const char* saved_names_key = "__names__";

/// As uint8, with a zero byte after each name.
Array pack_names(std::span<const std::string>);
std::vector<std::string> unpack_names(const Array&);

/// For each of `own`, its position in `saved`, which is as long. Names that repeat pair up in
/// order, and so do those that only one side has.
std::vector<std::size_t> saved_positions(std::span<const std::string> saved,
                                         std::span<const std::string> own);

}  // namespace lockstep::detail
