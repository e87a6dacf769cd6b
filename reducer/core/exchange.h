// How gradients cross between the ranks. A new way is a new Exchange, in reducer/exchange.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <lockstep/array/core/event.h>
#include <lockstep/reducer/core/accumulator.h>
#include <lockstep/reducer/core/ledger.h>
#include <lockstep/reducer/wire.h>

namespace lockstep::detail {

/// A bucket that backward has finished with.
struct BucketJob {
  const GradientBucket* bucket = nullptr;  ///< Null if there is none, or if it is deferred.
  EventHandle ready;                       ///< When its device has written all of it.
  Weight weight;
};

/// A step that no rank has failed, once all but its deferred buckets hold means.
struct DeferredJob {
  const Ledger& ledger;
  const Buckets& buckets;
  const LateSums& late_means;
  EventHandle ready;
  double share;  ///< What turns this rank's sums into its share of the mean.
};

/// Turns each rank's sums into their mean. The two functions that reduce are collectives, and run
/// on the communication thread; the rest are called while that thread is idle, or are const.
class Exchange {
 public:
  using State = std::map<std::string, Array>;

  virtual ~Exchange() = default;

  /// Whether the bits of a mean are the same in any layout of the buckets.
  virtual bool is_layout_invariant() const { return false; }
  /// Whether any bucket is worth sending before backward has ended.
  virtual bool overlaps() const { return true; }
  /// Whether the bucket is left to reduce_deferred(), which knows what the ledger says.
  virtual bool defers(const GradientBucket& /*bucket*/) const { return false; }
  /// How a sum that missed its bucket travels.
  virtual Segment segment_for(const Array& sum) const { return {.array = sum, .weighted = true}; }

  /// Reduces the job's bucket, if it has one, and the `piggybacked` segments in the same
  /// collective. Returns the sum of the ranks' counts.
  virtual double reduce(const BucketJob&, std::vector<Segment> piggybacked) = 0;
  /// Returns how many collectives that took.
  virtual std::size_t reduce_deferred(const DeferredJob& /*job*/) { return 0; }

  // These are for an exchange that remembers earlier steps.
  virtual void buckets_rebuilt(const Buckets& /*buckets*/) {}
  virtual void save(State& /*state*/) const {}
  /// It is called on a new exchange, which is dropped if this throws.
  virtual void load(const State& /*state*/) {}
};

/// As in DdpOptions, and the same on all ranks.
struct ExchangeOptions {
  BucketHook hook;
  Wire wire = Wire::float32;
  int powersgd_rank = 4;
};

/// `all_on_host` says that no rank has its parameters on a GPU.
std::unique_ptr<Exchange> make_exchange(const ExchangeOptions&, std::span<const NamedArray>,
                                        bool all_on_host, const Group&);
/// PowerSGD for float32 buckets. `others` reduces the rest.
std::unique_ptr<Exchange> make_power_sgd(std::unique_ptr<Exchange> others,
                                         std::span<const NamedArray>, int rank, const Group&);

}  // namespace lockstep::detail
