// Sums between the devices of one process.
#pragma once

#include <span>

#include <lockstep/array/array.h>

namespace lockstep::detail {

/// The sum of `terms`, which have one shape and dtype and lie on devices other than `home`, as a
/// new array on `home`. It is ordered after the work so far on their devices, and does not wait for
/// it, except when NCCL first meets a GPU.
Array sum_across_devices(std::span<const Array> terms, Device home);

}  // namespace lockstep::detail
