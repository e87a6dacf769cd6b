// NCCL between the GPUs of one process.
#pragma once

#include <span>

#include <lockstep/array/array.h>

namespace lockstep::detail {

/// As sum_across_devices(), by one grouped call of NCCL. Undefined where that is not to be used.
Array try_sum_by_nccl(std::span<const Array> terms, Device home);

/// While one exists, try_sum_by_nccl() declines; making one waits for the sums in flight.
///
/// A group's communicator holds one. Those sums are not waited for, so they cannot take turns with
/// it, and to let timing choose their path would change their bits from run to run.
class ReplicaSumBan {
 public:
  ReplicaSumBan();
  ReplicaSumBan(const ReplicaSumBan&) = delete;
  ReplicaSumBan& operator=(const ReplicaSumBan&) = delete;
  ~ReplicaSumBan();
};

}  // namespace lockstep::detail
