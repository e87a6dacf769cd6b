// An all-gather for many arrays at once, each of which is up to date only in one rank's slice.
#pragma once

#include <span>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// A rank's slice of a one-dimensional array. It starts at a multiple of 64 elements, so a kernel
/// meets the same vectors in it as in the whole.
Array slice_of_rank(const Array& flat, int ranks, int rank);

/// A collective: fills in the other ranks' slices. It stages only a little at a time.
void gather_in_place(const Group&, std::span<const Array> flats);

}  // namespace lockstep::detail
