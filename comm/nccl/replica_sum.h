// Sums between the devices of one process.
#pragma once

#include <span>

#include <lockstep/array/array.h>

namespace lockstep::detail {

/// The sum of `terms`, which have one shape and dtype and lie on devices other than `home`, as a
/// new array on `home`. It is ordered after the work so far on their devices, and does not wait for
/// it, except when NCCL first meets a GPU.
Array sum_across_devices(std::span<const Array> terms, Device home);

/// While one exists, sum_across_devices() does without NCCL. Making one waits for the sums in
/// flight.
///
/// Each NCCL transport holds one. Nobody waits for those sums, so they cannot take the lock that
/// keeps two communicators from deadlocking, and to let timing choose their path would change their
/// bits from run to run.
class ReplicaSumBan {
 public:
  ReplicaSumBan();
  ReplicaSumBan(const ReplicaSumBan&) = delete;
  ReplicaSumBan& operator=(const ReplicaSumBan&) = delete;
  ~ReplicaSumBan();
};

}  // namespace lockstep::detail
