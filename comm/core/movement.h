// The collectives that cut and join arrays. Each is a step that follows a handshake, and gives a
// contiguous array on the device of the courier's payload.
#pragma once

#include <optional>

#include <lockstep/comm/core/courier.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Joins on `root`, or with none on every rank.
Group::Joined gather(Courier, int dim, std::optional<int> root);
/// A rank whose payload is undefined gets its part on "cpu".
Array scatter(Courier, int dim, const Group::Sizes&, int root);
Array all_to_all(Courier, int dim, const Group::Sizes&);

}  // namespace lockstep::detail
