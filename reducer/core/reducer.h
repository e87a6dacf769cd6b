#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <lockstep/array/core/event.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/reducer/core/buffer_reducer.h>
#include <lockstep/reducer/core/layout.h>
#include <lockstep/reducer/core/ledger.h>
#include <lockstep/reducer/core/progress.h>
#include <lockstep/reducer/exchange/power_sgd.h>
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
/// flush(), close() and wait().
class Reducer {
 public:
  /// A collective. `trainable` says which parameters start with a slot.
  Reducer(std::vector<NamedArray> parameters, const std::vector<bool>& trainable,
          const std::vector<ReplicatedBuffer>& buffers, const Group&, ReducerOptions);

  /// Between passes: makes sure that the next pass changes no array that wait() or local_sum() has
  /// returned for `parameter`. It costs a copy only if such an array is still in use.
  void reclaim(std::size_t parameter);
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
  /// Sends all buckets but the last, and waits for this rank's device. It throws any error of a
  /// kernel that shows only now; the caller then spoils the step, and goes on to close().
  void flush();
  /// Sends all the rest and the ledger, without waiting. What goes wrong here spoils the step.
  void close(const std::vector<bool>& trainable);
  /// The mean for each parameter that any rank used, valid until the next pass, in sum_dtype(). If
  /// anything went wrong anywhere, it throws a GroupError on every rank. Either way the sums start
  /// afresh.
  std::vector<Array> wait();

  /// Between passes: this rank's sum so far, which may be undefined, and a way to replace it.
  Array local_sum(std::size_t parameter) const;
  void set_local_sum(std::size_t parameter, const Array&);
  void count_step(std::size_t parameter);
  /// Whether a gradient since the last call was seen not to be finite. Only a sample of each is
  /// looked at, and only on "cpu", so this can name a culprit but never clear one.
  bool saw_non_finite_gradient() { return std::exchange(saw_non_finite_, false); }

  // Comparing the replicas where there is no ledger to carry a checksum. All three are collectives
  // if they compare, and then throw a GroupError on every rank if the replicas differ.
  void compare_replicas(std::string_view op) const;
  /// An optimizer is about to use the gradient of `parameter`. If nothing has been synchronised
  /// since its last step, the gradient was set by hand, and now and then this compares.
  void compare_before_step(std::size_t parameter);
  /// The gradients of a step are being summed by other means. Now and then this compares.
  void compare_as_synchronisation(std::string_view op);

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
    Array* slot = nullptr;        ///< In that bucket.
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
    bool has_samples() const { return plain || count > 0; }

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
  template <class Action>
  void attempt(const Action&);
  Sealed seal_next_bucket();
  void send_next_bucket();
  void submit(std::function<void()> job);
  void update_guesses();
  void forget_sums();
  void forget_steps();
  bool counts_to_checksum(std::int64_t& counter) const;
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
  ReducerProgress activity_;
  Group group_;
  ReducerOptions options_;
  BufferReducer buffers_;
  std::vector<Entry> entries_;
  Layout layout_;
  std::vector<GradientBucket> buckets_;
  std::int64_t synchronisations_ = 0;
  std::int64_t synchronisations_elsewhere_ = 0;
  std::int64_t steps_by_hand_ = 0;
  std::int64_t steps_by_hand_in_a_row_ = 0;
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
  bool saw_non_finite_ = false;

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
