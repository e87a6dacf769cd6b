// Decides which sharded arrays are whole on this rank.
//
// Parameters are gathered in units of neighbours, when an op first touches one. A unit is evicted
// when the next but one is needed, unless the running op has used it. So no module has to say where
// its layers begin, and tied weights, checkpoints and users' Functions need nothing special. Where
// rounds overlap with computing, the unit that came next in the last step is prefetched.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include <lockstep/array/core/residency.h>
#include <lockstep/reducer/fully_sharded/slice_exchange.h>

namespace lockstep::detail {

struct GathererOptions {
  int ranks_with_replicas;
  bool is_first_replica;
  bool overlaps = false;
  bool keeps_parameters = false;  ///< Whether they stay whole until they change.
};

/// The arrays that it shards keep it alive. One thread at a time may use them.
class Gatherer final : public Shard::Ranks, public std::enable_shared_from_this<Gatherer> {
 public:
  Gatherer(Group group, GathererOptions options)
      : options_(options), exchange_(std::move(group), options.overlaps) {}

  /// A sharded array, of which `slice` is this rank's slice_of_rank().
  Array make_array(const Array& slice, const Shape&, ShardKey);
  /// Shards the storage of an array that covers it, and frees the rest of its memory.
  void take_over(const Array&, ShardKey);
  /// Groups arrays that were taken over into units of about that size, in their order.
  void form_units(std::span<const Array> parameters, std::size_t unit_bytes);

  /// For construction, in which each rank draws its own random numbers. From now on, what is taken
  /// over or written gets the values of rank 0, so all ranks must make the same changes.
  void follow_rank_zero() { follows_rank_zero_ = true; }

  /// As SliceExchange::reduce().
  void reduce(ArraysByKey gradients, double weight);
  /// As SliceExchange::serve(). It first evicts all that it may.
  void serve(ShardRequest::Kind);
  GradientSums& sums() { return exchange_.sums(); }
  /// Counts a change that all ranks must make alike.
  void count_change() { ++other_changes_; }
  const Group& group() const { return exchange_.group(); }

  void sum_in_place(const Array& array) override { group().all_reduce(array); }
  int count_with_replicas() const override { return options_.ranks_with_replicas; }
  bool is_first_replica() const override { return options_.is_first_replica; }

 private:
  class Member;
  struct Unit;
  using UnitHandle = std::shared_ptr<Unit>;

  void attach(const std::shared_ptr<Storage>&, LocalSlice);
  void fetch(const UnitHandle&);
  void request(const UnitHandle&);
  void prefetch_after(const Unit&);
  void evict_unless(const std::function<bool(const UnitHandle&)>& is_needed);
  /// Brings the slices up to date, and returns ShardRequest::changes.
  std::uint64_t settle_changes();
  void learn_order();

  GathererOptions options_;
  bool follows_rank_zero_ = false;
  std::vector<UnitHandle> parameter_units_;
  std::vector<UnitHandle> held_;  ///< The units that are whole, or on their way.
  UnitHandle latest_;             ///< The one that was used last.
  std::atomic<std::thread::id> user_;
  std::uint64_t other_changes_ = 0;

  // The numbers of parameter units, in the order in which they were fetched.
  std::vector<std::int64_t> trace_;  ///< By this rank, in this pass.
  std::vector<std::int64_t> plan_;   ///< By rank 0, in the last pass of the last step.
  std::ptrdiff_t place_in_plan_ = 0;

  SliceExchange exchange_;
};

}  // namespace lockstep::detail
