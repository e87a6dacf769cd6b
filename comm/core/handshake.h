// The check, before any data moves, that all ranks are making the same call.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

class HostTransport;
class Link;

/// Describes the thread that made a call, in terms that mean the same on every rank.
struct ThreadLabel {
  std::uint32_t number = 0;  ///< Threads are numbered in the order of their first use of the group.
  /// Whether this thread was started before the one with the previous number.
  bool is_older_than_previous = false;

  bool operator==(const ThreadLabel&) const = default;
};

/// All that the ranks must agree on in one collective. It is plain bytes, so it can be sent.
struct Call {
  enum class Kind {
    all_reduce,
    broadcast,
    reduce,
    all_gather,
    gather,
    scatter,
    reduce_scatter,
    all_to_all,
    barrier,
    split,
    duplicate,
    start,
    allocate_shared,
    sharded_step,
    sharded_state,
    gather_weights,
    scatter_gradients,
  };
  /// Stands in a shape for a length that may differ between ranks.
  static constexpr std::int64_t any_length = -1;

  Kind kind = Kind::barrier;
  std::optional<ReduceOp> op;
  std::optional<Dtype> dtype;
  Shape shape;  ///< Meaningful only if there is a dtype.
  std::optional<int> root;
  std::optional<int> dim;
  std::optional<std::uint64_t> layout;  ///< A digest of further segments, or of the parts' sizes.
  std::uint64_t sequence = 0;
  ThreadLabel thread;

  bool operator==(const Call&) const = default;
};

/// A call on `array`. Throws unless the array is defined and fit for `op`.
Call call_on(Call::Kind, const Array& array, std::optional<ReduceOp> op = {});
const char* name_of(Call::Kind);
/// As in "all_reduce(float32 [2, 3], sum) as collective 7".
std::string to_string(const Call&);

/// One rank's share in a weighted mean, which is sum(scale * x) / sum(count) over the ranks.
struct Weight {
  double scale = 1;
  double count = 1;
};

/// What a rank sends in a handshake: its call, and facts that may differ between ranks.
struct CallDescriptor {
  Call call;
  Weight weight;
  std::uint64_t placement = 0;     ///< A digest of where its arrays lie in shared memory.
  std::optional<int> gpu;          ///< The GPU of those arrays that NCCL could carry, if any.
  std::uint64_t gpu_segments = 0;  ///< A digest of which arrays those are.
  /// The total count, if an earlier handshake has established it and that all ranks make this call.
  std::optional<double> settled_count;
};

/// The descriptor of a call that only moves data to or from `device`.
CallDescriptor describe(const Call&, Device device);

/// The GPUs that the ranks' arrays are on.
struct GpuChoice {
  int own;
  std::uint64_t digest;  ///< Identifies the GPUs of all ranks together.
};

/// The result of a handshake.
struct Agreement {
  std::span<const CallDescriptor> local;  ///< The descriptors of the ranks of this node.
  Weight own_weight;
  double total_count;             ///< The sum over the group, with the same bits on every rank.
  std::optional<GpuChoice> gpus;  ///< Set only if all ranks have the same arrays on a GPU.
};

/// Returns once every rank has made the same call. If two calls differ, it breaks the group and
/// throws on every rank.
Agreement handshake(Link&, HostTransport&, const CallDescriptor&);

}  // namespace lockstep::detail
