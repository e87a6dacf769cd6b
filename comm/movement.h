// The collectives that only move bytes. Each is a step that follows a handshake.
#pragma once

#include <optional>

#include <lockstep/comm/group.h>
#include <lockstep/comm/link.h>

namespace lockstep::detail {

/// The array itself, if it is contiguous and in host memory already.
inline Array on_host(const Array& array) { return array.to(Device()).contiguous(); }

void broadcast(Link&, const Array& contiguous, int root);

// These take any strides and device, and give contiguous arrays in host memory.

/// Joins on `root`, or with none on every rank.
Group::Joined gather(Link&, const Array&, int dim, std::optional<int> root);
Array scatter(Link&, const Array&, int dim, const Group::Sizes&, int root);
Array all_to_all(Link&, const Array&, int dim, const Group::Sizes&);

}  // namespace lockstep::detail
