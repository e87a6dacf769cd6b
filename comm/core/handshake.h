#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <lockstep/comm/core/link.h>
#include <lockstep/comm/shm/node_group.h>

namespace lockstep::detail {

/// The GPUs that the ranks have brought.
struct GpuChoice {
  int own;
  std::uint64_t digest;  ///< Of every rank's.
};

struct Agreement {
  std::span<const CallDescriptor> neighbours;
  double total_count;             ///< Over the whole group, and the same bits on every rank.
  std::optional<GpuChoice> gpus;  ///< Only if all ranks have the same arrays on a GPU.
};

/// Returns once every rank has made the same call. If two differ, it breaks the group and throws
/// on every rank. Its messages have one size for all calls, so they always pair up.
Agreement handshake(Link&, NodeGroup&, const CallDescriptor&);

}  // namespace lockstep::detail
