#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/array/event.h>
#include <lockstep/comm/activity.h>
#include <lockstep/reducer/agreement.h>
#include <lockstep/reducer/buffer_averager.h>
#include <lockstep/reducer/layout.h>
#include <lockstep/reducer/ledger.h>
#include <lockstep/reducer/power_sgd.h>
#include <lockstep/reducer/step_stats.h>
#include <lockstep/reducer/wire.h>

namespace lockstep::detail {

/// As in DdpOptions, and the same on all ranks.
struct ReducerOptions {
  std::size_t bucket_bytes;  ///< 0 leaves it to the Reducer.
  std::int64_t checksum_interval;
  BucketHook hook;
  Wire wire = Wire::float32;
  int powersgd_rank = 4;
  bool overlap = true;
};

/// Sums each parameter's gradients over the passes since the last synchronisation, and then takes
/// their mean over ranks. It knows Arrays only; docs/reducer.md explains the protocol.
///
/// Readiness decides when a bucket is sent, never whether the answer is right: what misses its
/// bucket is sent afterwards, once the ledger has told every rank about it.
///
/// A pass is begin(), any number of announce() and receive(), and then, if it is to synchronise,
/// close() and wait().
class Reducer {
 public:
  /// A collective. `trainable` says which parameters start with a slot.
  Reducer(std::vector<NamedArray> parameters, const std::vector<bool>& trainable,
          const std::vector<Array>& buffers, const Group&, ReducerOptions);

  /// `count` is the number of samples that the pass's loss is a mean over.
  void begin(std::optional<double> count);
  /// A gradient for `parameter` is on its way.
  void announce(std::size_t parameter, bool nested);
  /// Memory to compute that gradient straight into, or an undefined array.
  Array destination(std::size_t parameter) const;
  /// The gradient has come; it is undefined if it turned out that there is none.
  void receive(std::size_t parameter, const Array& gradient);
  /// Sends, in order, the buckets that wait for nothing. The last always waits for close().
  void send_ready_buckets();

  /// The sums cannot be trusted. Unless they are cleared first, wait() says why on every rank.
  void spoil(const std::string& reason) { passes_.failure = reason; }
  /// Sends all the rest, without waiting.
  void close(const std::vector<bool>& trainable);
  bool is_done() const;
  /// The mean for each parameter that any rank used, valid until the next pass. If anything went
  /// wrong anywhere, it throws a GroupError on every rank. Either way the sums start afresh.
  std::vector<Array> wait();

  /// Between passes: this rank's sum so far, which may be undefined, and a way to replace it.
  Array local_sum(std::size_t parameter) const;
  void set_local_sum(std::size_t parameter, const Array&);
  void count_step(std::size_t parameter);
  /// The pass is over, and keeps its gradients local.
  void leave_local() { activity_.end_local_backward(); }

  std::map<std::string, Array> history() const;
  void restore_history(const std::map<std::string, Array>&);  ///< A collective.

  const Group& group() const { return group_; }
  const ReducerOptions& options() const { return options_; }
  StepStats last_step() const { return stats_; }

 private:
  static constexpr std::size_t no_bucket = SIZE_MAX;

  /// Its arrays are elsewhere, since every step goes over all entries several times.
  struct Entry {
    bool has_sum() const { return slot_filled || side; }

    std::size_t bucket = no_bucket;
    const Array* slot = nullptr;  ///< In that bucket.
    bool slot_filled = false;     ///< Otherwise it holds whatever the last step left.
    std::unique_ptr<Array> side;  ///< Takes what cannot go into the slot.

    // Nested backwards announce themselves late, so as many are expected as there were lately.
    int nested_guess = 0;
    int nested_seen = 0;
    int steps_overguessed = 0;
    std::uint64_t last_arrival = 0;

    std::int64_t steps = 0;  ///< Of an optimizer, since the last synchronisation.
    std::int64_t steps_frozen = 0;
    std::int64_t patience = 1;  ///< How long it keeps its slot while frozen.
  };

  /// The passes since the last synchronisation.
  struct Passes {
    Weight weight() const { return {.scale = unit, .count = plain ? 1 : count}; }

    double unit = 1;  ///< The weight of the first. Later ones are scaled to match.
    double count = 0;
    bool plain = false;  ///< Whether any came with no count.
    bool partly_cleared = false;
    std::optional<std::string> failure;
  };

  /// A bucket, and the point in its device's work at which it is complete. It is null if there is
  /// none, or if it waits to be compressed.
  struct Sealed {
    const GradientBucket* bucket = nullptr;
    EventHandle ready;
  };

  bool can_use_slot(const Entry& entry) const {
    return entry.bucket != no_bucket && entry.bucket >= sent_;
  }
  bool is_compressed(const Array& gradients) const {
    return power_sgd_ && PowerSgd::carries(gradients);
  }
  Sealed seal_next_bucket();
  void send_next_bucket();
  void submit(std::function<void()> job);
  void update_guesses();
  void forget_sums();
  Ledger write_ledger(const std::vector<bool>& trainable);

  // On the group's thread, in reducer_exchange.cpp
  void exchange(const Sealed&, std::vector<Segment> riders);
  void finish(const Sealed& last, const Ledger&);
  void exchange_late(const Ledger&);
  void revise_layout(const Ledger&);
  void adopt(Layout);

  // In reducer_wire.cpp
  void choose_transport(std::span<const std::size_t> trainable);
  void fit_buckets_to_link(std::span<const std::size_t> with_slots);
  void exchange_compressed(const Ledger&, const EventHandle& ready);

  std::vector<NamedArray> parameters_;
  ReducerActivity activity_;
  Group group_;
  ReducerOptions options_;
  BufferAverager buffers_;
  std::vector<Entry> entries_;
  Layout layout_;
  std::vector<GradientBucket> buckets_;
  std::int64_t synchronisations_ = 0;
  bool follows_arrival_order_ = false;

  bool all_on_host_ = true;  ///< Whether no rank has its parameters on a GPU.
  bool overlaps_ = true;
  bool measures_link_ = false;
  std::size_t bucket_bytes_ = 0;
  std::optional<Dtype> travels_as_;
  std::optional<PowerSgd> power_sgd_;

  Passes passes_;
  std::size_t sums_held_ = 0;
  std::uint64_t arrivals_ = 0;

  // Of the present pass
  double scale_ = 1;
  std::vector<int> pending_;  ///< For each bucket, the gradients that it waits for.
  std::size_t sent_ = 0;
  std::vector<Work> in_flight_;
  double total_count_ = 0;  ///< Of all ranks. Every exchange tells it.
  Testimony testimony_;
  std::optional<std::string> fault_;
  std::vector<Array> means_;
  StepStats stats_;
};

}  // namespace lockstep::detail
