#pragma once

#include <span>

#include <lockstep/comm/link.h>
#include <lockstep/comm/neighbourhood.h>

namespace lockstep::detail {

struct Agreement {
  std::span<const Card> neighbours;
  double total_count;  ///< Over the whole group, and the same bits on every rank.
};

/// Returns once every rank has made the same call. If two differ, it breaks the group and throws
/// on every rank. Its messages have one size for all calls, so they always pair up.
Agreement shake_hands(Link&, Neighbourhood&, const Card&);

}  // namespace lockstep::detail
