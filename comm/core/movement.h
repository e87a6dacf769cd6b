// The collectives that cut and join arrays, on any transport. Each runs after its handshake, and
// returns a contiguous array on the device of its input.
#pragma once

#include <optional>

#include <lockstep/comm/core/transport.h>

namespace lockstep::detail {

struct MoveContext {
  Link& link;
  Transport& transport;
  Payload input;  ///< Its event is replaced when the device is given more work to prepare buffers.
  /// A receive buffer of the likely shape, which was allocated before the input's event. One that
  /// is allocated later makes the collective wait for the device's later work. It may be undefined.
  Array spare;
};

/// Joins the inputs on `root`, or on every rank if there is no root.
Group::Joined gather(MoveContext, int dim, std::optional<int> root);
/// A rank whose input is undefined gets its part on "cpu".
Array scatter(MoveContext, int dim, const Group::Sizes&, int root);
Array all_to_all(MoveContext, int dim, const Group::Sizes&);

}  // namespace lockstep::detail
