// An optimizer as arrays: "kind", "steps" with a count for each parameter, and for parameter N
// "N.shape" and "N.state.NAME".
#pragma once

#include <cstddef>
#include <ranges>
#include <string>

namespace lockstep::detail {

inline std::string state_prefix(std::size_t parameter) {
  return std::to_string(parameter) + ".state.";
}

/// The entries of a state_dict() that start with state_prefix().
template <class Arrays>
auto state_of_parameter(Arrays& arrays, std::size_t parameter) {
  std::string bound = state_prefix(parameter);
  const auto first = arrays.lower_bound(bound);
  ++bound.back();
  return std::ranges::subrange(first, arrays.lower_bound(bound));
}

}  // namespace lockstep::detail
