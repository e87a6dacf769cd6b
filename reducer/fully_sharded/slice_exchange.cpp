#include <exception>
#include <utility>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/side_effect_log.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/hash.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/fully_sharded/slice_exchange.h>

namespace lockstep::detail {
namespace {

std::uint64_t digest_of_keys(const std::set<ShardKey>& keys) {
  std::uint64_t digest = 0;
  for (const ShardKey key : keys) digest = digest_with(digest, key);
  return digest;
}

}  // namespace

std::shared_ptr<const LocalSlice> SliceExchange::publish(LocalSlice slice) {
  const std::scoped_lock lock(mutex_);
  if (published_.size() >= size_to_prune_at_) {
    std::erase_if(published_, [](const auto& entry) { return entry.second.expired(); });
    size_to_prune_at_ = 2 * published_.size() + 1;
  }
  while (auto taken = published_[slice.key].lock()) {
    if (taken->values.shares_memory_with(slice.values)) return taken;
    slice.key = digest_with(slice.key, 0);
  }
  auto shared = std::make_shared<const LocalSlice>(std::move(slice));
  published_[shared->key] = shared;
  return shared;
}

std::shared_ptr<const LocalSlice> SliceExchange::published(ShardKey key) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = published_.find(key);
  if (auto slice = entry != published_.end() ? entry->second.lock() : nullptr) return slice;
  fail<GroupError>(
      "FullyShardedDataParallel: another rank reads a sharded array that {} does not have. All "
      "ranks must call an optimizer's state_dict(), and keep it while any reads it",
      name_in_group(group_, group_.rank()));
}

Work SliceExchange::gather(ArraysByKey wholes, std::uint64_t changes) {
  return start([this, changes, wanted = std::move(wholes)] {
    run_round(ShardRequest::Kind::gather, changes, wanted);
  });
}

void SliceExchange::reduce(ArraysByKey gradients, double weight, std::uint64_t changes) {
  latest_reduction_.wait();  // Otherwise whole gradients would pile up behind a slow link.
  latest_reduction_ = start([this, weight, changes, own = std::move(gradients)] {
    run_round(ShardRequest::Kind::reduce, changes, own, weight);
  });
}

void SliceExchange::serve(ShardRequest::Kind kind, std::uint64_t changes) {
  const auto is_over = [kind](const NegotiatedRound& round) {
    return round.is_idle() &&
           (kind == ShardRequest::Kind::end_of_local_pass || !round.has_local_pass);
  };
  start([&] {
    while (!is_over(run_round(kind, changes))) continue;
  }).wait();
}

GradientSums& SliceExchange::sums() {
  drain();
  return sums_;
}

Work SliceExchange::start(std::function<void()> job) {
  auto guarded = [this, run = std::move(job)] {
    const KeepFailuresDeferred for_the_program;
    const SideEffectLog::Pause unlogged;
    try {
      run();
    } catch (const std::exception& error) {
      group_.abort(error.what());  // The other ranks may be waiting in what this one skipped.
      throw;
    }
  };
  if (overlaps_) return latest_ = group_.submit(std::move(guarded));
  guarded();
  return {};
}

NegotiatedRound SliceExchange::run_round(ShardRequest::Kind kind, std::uint64_t changes,
                                         const ArraysByKey& own, double weight) {
  const Span span(overlaps_ ? SpanKind::background : SpanKind::blocked, "bucket", "sharded arrays");
  ShardRequest request{kind, changes};
  for (const auto& [key, array] : own) request.keys.push_back(key);
  NegotiatedRound round = negotiate(group_, request);
  const ArraysByKey none;
  const bool reduces = kind == ShardRequest::Kind::reduce;
  if (!round.to_reduce.empty()) reduce_scatter(round.to_reduce, reduces ? own : none, weight);
  if (!round.to_gather.empty()) all_gather(round.to_gather, reduces ? none : own);
  return round;
}

void SliceExchange::all_gather(const std::set<ShardKey>& keys, const ArraysByKey& wanted) const {
  std::vector<Array> wholes;
  for (const ShardKey key : keys) {
    const auto slice = published(key);
    const Array& whole = wholes.emplace_back(
        wanted.contains(key) ? wanted.at(key) : empty_beside(slice->values, {slice->whole_length}));
    slice_of_rank(whole, group_.size(), group_.rank()).copy_(slice->values);
  }
  gather_in_place(group_, wholes, Call::Kind::gather_weights, digest_of_keys(keys));
}

void SliceExchange::reduce_scatter(const std::set<ShardKey>& keys, const ArraysByKey& gradients,
                                   double weight) {
  std::vector<Array> terms;
  std::vector<Array> results;
  for (const ShardKey key : keys) {
    const auto slice = published(key);
    const Dtype dtype = compute_dtype(slice->values.dtype());
    const Device device = slice->values.device();
    terms.push_back(gradients.contains(key) ? gradients.at(key)
                                            : Array::zeros({slice->whole_length}, dtype, device));
    results.push_back(Array::empty(slice->values.shape(), dtype, device));
  }
  // The sum is divided by the total count, so rank 0 alone gives the unit once there is one.
  const double share_of_unit = group_.rank() == 0 ? sums_.unit : 0;
  const double count = sums_.slices.empty() ? weight : share_of_unit;
  sums_.unit = reduce_scatter_slices(group_, terms, results, {weight, count}, digest_of_keys(keys));
  for (auto result = results.begin(); const ShardKey key : keys) {
    const auto [sum, is_first] = sums_.slices.try_emplace(key, *result);
    if (!is_first) map_into("Reducer", sum->second, functor::Add{}, sum->second, *result);
    ++result;
  }
}

}  // namespace lockstep::detail
