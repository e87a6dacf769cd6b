// What the host's stand-in for NCCL offers beyond NCCL, to tests.
//
// It has non-blocking communicators only. A call that NCCL forbids returns an error. So does work
// on a GPU where another communicator has some in flight, which NCCL only warns may deadlock. Ranks
// whose calls do not match abort the process.
#pragma once

#include <atomic>
#include <cstdint>

namespace nccl_host {

struct Controls {
  std::atomic<std::int64_t> calls = 0;      ///< Collectives, sends and receives so far.
  std::atomic<bool> stalled = false;        ///< While set, this process's operations do not begin.
  std::atomic<bool> abort_hangs = false;    ///< While set, ncclCommAbort does not return.
  std::atomic<bool> network_fails = false;  ///< While set, communicators report a remote error.
};

Controls& controls();

}  // namespace nccl_host
