#pragma once

#include <lockstep/comm/mpi/link.h>

namespace lockstep::detail {

/// A step of a collective: gives every rank the contiguous array of `root`.
void pipelined_broadcast(MpiLink&, const Array&, int root);

}  // namespace lockstep::detail
