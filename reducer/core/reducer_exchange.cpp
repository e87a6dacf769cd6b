// The Reducer's work on its group's thread. Every choice here follows from the ledger, which is the
// same on all ranks, so all make the same collectives.
#include <algorithm>
#include <numeric>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/timeline.h>
#include <lockstep/reducer/core/reducer.h>

namespace lockstep::detail {
namespace {

using Mark = Ledger::Mark;

void append(std::vector<Segment>& segments, const std::vector<Segment>& more) {
  segments.insert(segments.end(), more.begin(), more.end());
}

}  // namespace

/// Takes the mean of the bucket, if there is one, and reduces `riders` in the same exchange.
void Reducer::exchange(const Sealed& sealed, std::vector<Segment> riders) {
  const GradientBucket* bucket = sealed.bucket;
  const Span span(SpanKind::background, "bucket", [&] {
    return bucket != nullptr
               ? fmt::format("bucket {} ({} bytes)", bucket->index, bucket->flat.nbytes())
               : "ledger";
  });
  const bool hooked = bucket != nullptr && options_.hook;
  // The step's first exchange shows that the ranks are in step, and its last has riders.
  std::optional<double> settled_count;
  if (riders.empty() && bucket != nullptr && bucket->index > 0 && all_on_host_ && !power_sgd_) {
    settled_count = total_count_;
  }
  if (bucket != nullptr && !hooked) {
    riders.push_back({.array = bucket->flat,
                      .weighted = true,
                      .ready = sealed.ready,
                      .travels_as = travels_as_});
  }
  const bool total_is_unknown = hooked && bucket->index == 0;
  if (!riders.empty() || total_is_unknown) {
    total_count_ = all_reduce_segments(group_, riders, passes_.weight(), settled_count);
  }
  if (!hooked) return;
  const Array& flat = bucket->flat;
  const double share = total_count_ > 0 ? passes_.unit / total_count_ : 0;
  map_into("Reducer", flat, functor::Mul{}, flat, constant_beside(flat, share));
  options_.hook(*bucket, group_);
}

void Reducer::finish(const Sealed& last, const Ledger& ledger) {
  std::vector<Segment> riders = ledger.segments();
  append(riders, buffers_.pack_expected(passes_.has_samples()));
  exchange(last, std::move(riders));
  fault_ = find_fault(group_, ledger, testimony_, parameters_);
  if (fault_) return;

  exchange_late(ledger);
  exchange_compressed(ledger, last.ready);
  buffers_.unpack(ledger);
  means_.assign(entries_.size(), {});
  for (std::size_t index = 0; total_count_ > 0 && index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    if (!ledger.get(Mark::used, index)) continue;
    if (entry.slot != nullptr && entry.side) {
      map_into("Reducer", *entry.slot, functor::Add{}, *entry.slot, *entry.side);
    }
    // A rank that used it and has no slot for it has called it late, so all have a side.
    means_[index] = entry.slot != nullptr ? *entry.slot : *entry.side;
  }
  revise_layout(ledger);
}

/// One more exchange, only if some rank has gradients or buffers that the first one missed.
void Reducer::exchange_late(const Ledger& ledger) {
  std::vector<Segment> segments;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (!ledger.get(Mark::late, index)) continue;
    const Array& like = parameters_[index].values;
    std::unique_ptr<Array>& side = entries_[index].side;
    if (!side)
      side = std::make_unique<Array>(Array::zeros(like.shape(), sum_dtype(like), like.device()));
    segments.push_back({.array = *side, .weighted = true, .travels_as = travels_as_});
  }
  if (!segments.empty()) ++stats_.collectives;
  append(segments, buffers_.pack_unexpected(ledger, passes_.has_samples(), total_count_ > 0));
  if (!segments.empty()) all_reduce_segments(group_, segments, passes_.weight());
}

/// Once, to follow rank 0's order of arrival, and again whenever what is trainable changes.
void Reducer::revise_layout(const Ledger& ledger) {
  bool changes = false;
  bool any_used = false;
  std::vector<bool> wants_slot(entries_.size());
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    const bool has_slot = entry.bucket != no_bucket;
    const bool is_used = ledger.get(Mark::used, index);
    const bool is_live = is_used || ledger.get(Mark::trainable, index);
    entry.steps_frozen = is_live ? 0 : entry.steps_frozen + 1;
    // Patience grows with each thaw, so that freezing in turns soon stops moving the buckets.
    if (is_live && !has_slot) entry.patience *= 2;
    wants_slot[index] = is_live || (has_slot && entry.steps_frozen < entry.patience);
    changes = changes || wants_slot[index] != has_slot;
    any_used = any_used || is_used;
  }
  const bool first_order = any_used && !std::exchange(follows_arrival_order_, true);
  if (!changes && !first_order) return;

  std::vector<std::uint64_t> arrivals(entries_.size());
  // Subtracting 1 turns "never" into the latest time of all.
  std::ranges::transform(entries_, arrivals.begin(),
                         [](const Entry& e) { return e.last_arrival - 1; });
  group_.broadcast(Array::wrap(arrivals.data(), {std::ssize(arrivals)}, Dtype::int64), 0);
  std::vector<std::size_t> order(entries_.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::erase_if(order, [&](std::size_t index) { return !wants_slot[index]; });
  std::ranges::stable_sort(order, {}, [&](std::size_t index) { return arrivals[index]; });

  if (first_order) fit_buckets_to_link(order);
  Layout layout = plan_layout(parameters_, order, bucket_bytes_);
  if (layout == layout_) return;
  // The means move out first, so that the old buckets and the new never need room at once.
  for (Array& mean : means_) {
    if (mean.defined()) mean = mean.clone();
  }
  adopt(std::move(layout));
}

void Reducer::adopt(Layout layout) {
  for (Entry& entry : entries_) {
    entry.bucket = no_bucket;
    entry.slot = nullptr;
  }
  layout_.clear();
  buckets_.clear();
  buckets_ = allocate_buckets(parameters_, layout, group_);
  layout_ = std::move(layout);
  activity_.set_layout(layout_);
  for (GradientBucket& bucket : buckets_) {
    for (std::size_t place = 0; place < bucket.slots.size(); ++place) {
      Entry& entry = entries_[layout_[bucket.index][place]];
      entry.bucket = bucket.index;
      entry.slot = &bucket.slots[place].gradient;
    }
  }
  for (std::size_t index = 0; power_sgd_ && index < entries_.size(); ++index) {
    if (entries_[index].bucket == no_bucket) power_sgd_->forget(index);
  }
}

}  // namespace lockstep::detail
