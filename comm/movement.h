// The collectives that only move bytes. Each is a step that follows a handshake.
#pragma once

#include <optional>

#include <lockstep/comm/group.h>
#include <lockstep/comm/link.h>
#include <lockstep/comm/staging.h>

namespace lockstep::detail {

void broadcast(Link&, const Payload&, int root);

// These give contiguous arrays on the payload's device.

/// Joins on `root`, or with none on every rank.
Group::Joined gather(Link&, const Payload&, int dim, std::optional<int> root);
/// A rank whose payload is undefined gets its part on "cpu".
Array scatter(Link&, const Payload&, int dim, const Group::Sizes&, int root);
Array all_to_all(Link&, const Payload&, int dim, const Group::Sizes&);

}  // namespace lockstep::detail
