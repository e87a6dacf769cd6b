// How ranks that hold slices agree on their next collectives.
//
// A rank cannot gather a weight, or reduce a gradient, unless all the others take part. But their
// models may take other branches, or have no samples. So in each round every rank says what it
// needs, and then all carry out all the requests. Nearly always the requests are the same, and the
// round costs one all-reduce of two numbers.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Identifies a sharded array, alike on all ranks.
using ShardKey = std::uint64_t;

struct ShardRequest {
  enum class Kind : std::uint8_t {
    gather,
    reduce,
    // A rank of these kinds needs nothing, and only serves the others.
    end_of_local_pass,
    end_of_backward,
    join,
  };

  Kind kind;
  /// How often the rank has changed its slices. Slices fit together only if this is equal.
  std::uint64_t changes;
  std::vector<ShardKey> keys = {};
};

/// What all the ranks have asked for.
struct NegotiatedRound {
  std::set<ShardKey> to_gather;
  std::set<ShardKey> to_reduce;
  bool has_local_pass = false;  ///< Whether some rank has ended one, and so has more to do.

  bool is_idle() const { return to_gather.empty() && to_reduce.empty(); }
};

/// A collective. If the requests cannot all be met, it throws a GroupError on every rank.
NegotiatedRound negotiate(const Group&, const ShardRequest&);

}  // namespace lockstep::detail
