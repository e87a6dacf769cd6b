// Collectives on one number.
#pragma once

#include <vector>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Every rank's number, in rank order.
template <class Number>
std::vector<Number> all_gather_number(const Group& group, Number own) {
  return group.all_gather(Array::wrap(&own, {1}, dtype_of<Number>())).template to_vector<Number>();
}

/// The root's number.
inline std::int64_t broadcast_number(const Group& group, std::int64_t number, int root = 0) {
  group.broadcast(Array::wrap(&number, {}, Dtype::int64), root);
  return number;
}

}  // namespace lockstep::detail
