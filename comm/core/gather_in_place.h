// An all-gather for many arrays at once, each of which is up to date only in one rank's slice.
#pragma once

#include <cstdint>
#include <span>

#include <lockstep/comm/core/call.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// A rank's slice of a one-dimensional array. It starts at a multiple of 64 elements, so a kernel
/// meets the same vectors in it as in the whole.
Array slice_of_rank(const Array& flat, int ranks, int rank);

/// A collective: fills in the other ranks' slices. It stages only a little at a time. Arrays
/// of one size would pair up whatever they hold, so `contents` must be a digest of what they are.
void gather_in_place(const Group&, std::span<const Array> flats, Call::Kind,
                     std::uint64_t contents);

}  // namespace lockstep::detail
