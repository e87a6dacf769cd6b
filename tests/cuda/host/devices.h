#pragma once

#include <cstddef>
#include <mutex>

namespace cuda_host {

inline constexpr std::size_t device_capacity = std::size_t{16} << 30;

/// One lock guards all the GPUs, and is held while their work runs.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_devices();

int current_device();

/// Whether a kernel on `device` may touch the memory of `owner`.
bool can_reach(int device, int owner);

/// The one object of this type. It is never destroyed, since destructors elsewhere call CUDA.
template <class State>
State& immortal() {
  static auto* const state = new State;
  return *state;
}

}  // namespace cuda_host
