// How a state travels between rank 0, which alone sees the folder, and the other ranks.
#pragma once

#include <lockstep/comm/group.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

/// A collective. On rank 0, how the other ranks' arrays differ from its own, named as in Snapshot.
/// Only what differs travels, so replicated weights cost each rank one pass to hash them.
NamedArrays gather_differences(const Group&, const NamedArrays& own);

/// A collective: rank 0's `arrays`, changed by what its `differences` say of this rank.
NamedArrays hand_out(const Group&, const NamedArrays& arrays, const NamedArrays& differences);

}  // namespace lockstep::detail
