// An optimizer as arrays: "kind", "steps" with a count for each parameter, and for parameter N
// "N.shape" and "N.state.NAME". Master weights are one such NAME.
#pragma once

#include <cstddef>
#include <map>
#include <ranges>
#include <span>
#include <string>

#include <lockstep/array/array.h>

namespace lockstep::detail {

constexpr const char* master_name = "__master__";

constexpr bool has_master_weights(Dtype dtype) {
  return dtype == Dtype::bfloat16 || dtype == Dtype::float16;
}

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

/// The state in which parameter N has what parameter `positions[N]` has in `arrays`. It refuses
/// arrays that Optimizer::state_dict() did not write, since they may depend on the order too.
std::map<std::string, Array> reorder_optimizer_state(const std::map<std::string, Array>& arrays,
                                                     std::span<const std::size_t> positions);

}  // namespace lockstep::detail
