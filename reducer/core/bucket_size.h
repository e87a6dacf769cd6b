// How large buckets should be when they cross a network. Small ones start the link early and leave
// little for the end, but the link idles for a round trip between any two.
#pragma once

#include <cstddef>

#include <lockstep/base/polling.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

struct LinkSpeed {
  Seconds latency;          ///< Of a whole all_reduce.
  double bytes_per_second;  ///< Of the array that is reduced.
};

// Each gives 256 KiB, 1 MiB, 4 MiB or 16 MiB, for gradients of `total_bytes` in all.

std::size_t guessed_bucket_bytes(std::size_t total_bytes);
std::size_t bucket_bytes_for(LinkSpeed, std::size_t total_bytes);
/// A collective, with one answer for all ranks. It measures only if that can change the answer.
std::size_t measured_bucket_bytes(const Group&, std::size_t total_bytes);

}  // namespace lockstep::detail
