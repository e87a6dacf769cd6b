// Which gradients share a bucket, and how large a bucket is.
//
// Buckets are sent in order, so backward overlaps best with communication if they fill in order.
// The first layout guesses that gradients come last layer first. After one step the buckets are
// rebuilt in the order in which rank 0's came, as PyTorch's are, and after that only when
// parameters are frozen or unfrozen.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/base/polling.h>
#include <lockstep/reducer/core/buckets.h>
#include <lockstep/reducer/core/ledger.h>

namespace lockstep::detail {

struct LinkSpeed {
  Seconds latency;          ///< The time of a whole all-reduce of a few values.
  double bytes_per_second;  ///< The rate at which an array is reduced.
};

// Small buckets start a network early and leave little for the end of backward, but the network
// idles for a round trip between any two. These choose 256 KiB, 1 MiB, 4 MiB or 16 MiB, for
// gradients of `total_bytes` in all.
std::size_t guessed_bucket_bytes(std::size_t total_bytes);
std::size_t bucket_bytes_for(LinkSpeed, std::size_t total_bytes);

class LayoutPlanner {
 public:
  struct Usage {
    std::uint64_t last_arrival = 0;  ///< The number of its latest gradient among all. 0: never.
    std::int64_t steps_frozen = 0;
    std::int64_t patience = 1;  ///< For how many steps it keeps its slot while it is frozen.
  };
  /// All that the planner has learnt.
  struct State {
    std::vector<Usage> usages;  ///< For each parameter.
    std::uint64_t arrivals = 0;
    bool follows_arrivals = false;
    std::size_t bucket_bytes = 0;
  };

  /// With `bucket_bytes` of 0 the planner chooses. Only if it `may_measure` does it time the
  /// network for that, which gives another answer from run to run.
  LayoutPlanner(std::span<const NamedArray> parameters, std::size_t bucket_bytes, bool may_measure,
                bool on_gpus, const Group&);

  Layout first_layout(const std::vector<bool>& trainable);
  void note_arrival(std::size_t parameter) {
    state_.usages[parameter].last_arrival = ++state_.arrivals;
  }
  /// After a step, and a collective if the ledger calls for a change: the layout to rebuild the
  /// buckets in, if there is a better one.
  std::optional<Layout> revise(const Ledger&, const Buckets&, const Group&);

  bool measures_link() const { return measures_link_; }
  const State& state() const { return state_; }
  void restore(State state) { state_ = std::move(state); }

 private:
  Layout fill_buckets(std::span<const std::size_t> order) const;
  std::size_t bytes_of(std::span<const std::size_t> chosen) const;

  std::span<const NamedArray> parameters_;
  bool on_gpus_;
  bool has_network_;
  bool measures_link_;
  State state_;
};

}  // namespace lockstep::detail
