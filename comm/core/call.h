#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Describes the thread that made a call, in terms that mean the same on every rank.
struct ThreadLabel {
  std::uint32_t number = 0;  ///< Threads are numbered in the order of their first use of the group.
  bool is_older_than_previous =
      false;  ///< Whether it was started before the one numbered before it.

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
  };
  /// In a shape, the length that may differ between ranks.
  static constexpr std::int64_t any_length = -1;

  Kind kind = Kind::barrier;
  std::optional<ReduceOp> op;
  std::optional<Dtype> dtype;
  Shape shape;  ///< Only with a dtype.
  std::optional<int> root;
  std::optional<int> dim;
  std::optional<std::uint64_t> layout;  ///< A digest of further segments, or of the parts' sizes.
  std::uint64_t sequence = 0;
  ThreadLabel thread;

  bool operator==(const Call&) const = default;
};

const char* name_of(Call::Kind);
/// As in "all_reduce(float32 [2, 3], sum) as collective 7".
std::string to_string(const Call&);

}  // namespace lockstep::detail
