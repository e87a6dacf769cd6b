// The Reducer's work on the thread that runs backward: counting, summing and handing over.
#include <algorithm>
#include <bit>
#include <cmath>
#include <exception>
#include <span>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/reducer/core/reducer.h>

namespace lockstep::detail {
namespace {

/// How many steps a guess of nested arrivals outlives the last step that had as many.
constexpr int guess_memory_steps = 4;

/// sum = scale * gradient, plus the old sum if `adds`.
void store(const Array& sum, const Array& gradient, double scale, bool adds) {
  constexpr const char* op = "Reducer";
  if (scale == 1 && adds) {
    map_into(op, sum, functor::Add{}, sum, gradient);
  } else if (adds) {
    map_into(op, sum, functor::AddScaled{}, sum, gradient, constant_beside(sum, scale));
  } else if (scale != 1) {
    map_into(op, sum, functor::Mul{}, gradient, constant_beside(sum, scale));
  } else if (sum.data() != gradient.data() || !gradient.is_contiguous()) {
    sum.copy_(gradient);
  }
}

std::unique_ptr<Array> room_for(const Array& sum) {
  return std::make_unique<Array>(Array::empty(sum.shape(), sum_dtype(sum), sum.device()));
}

/// Looks at the start of a sum on the host. One bad sample makes nearly all of a gradient NaN, and
/// a pass over the whole of it would cost several percent of a step.
bool starts_finite(const Array& sum) {
  constexpr std::int64_t sample = 16;
  if (sum.device() != Device()) return true;
  return for_real(sum.dtype(), [&]<class T>() {
    const std::span values(sum.data<T>(), std::min(sum.numel(), sample));
    return std::ranges::all_of(values, [](T value) { return std::isfinite(value); });
  });
}

}  // namespace

Reducer::Reducer(std::vector<NamedArray> parameters, const std::vector<bool>& trainable,
                 const std::vector<ReplicatedBuffer>& buffers, const Group& group,
                 ReducerOptions options)
    : parameters_(std::move(parameters)),
      activity_(parameters_),
      group_(duplicate_for_any_thread(group)),
      options_(std::move(options)),
      buffers_(buffers, group),
      entries_(parameters_.size()) {
  std::vector<bool> flags = trainable;
  flags.push_back(!parameters_.empty() &&
                  parameters_[0].values.device().kind() != Device::Kind::cpu);
  const Array anywhere = Array::from_vector(flags, {std::ssize(flags)});
  group_.all_reduce(anywhere, ReduceOp::max);
  all_on_host_ = !anywhere.data<bool>()[trainable.size()];
  // Until a backward shows the real order, guess that gradients come last layer first.
  std::vector<std::size_t> order;
  for (std::size_t index = parameters_.size(); index-- > 0;) {
    if (anywhere.data<bool>()[index]) order.push_back(index);
  }
  choose_transport(order);
  adopt(plan_layout(parameters_, order, bucket_bytes_));
}

void Reducer::reclaim(std::size_t parameter) {
  const Entry& entry = entries_[parameter];
  if (entry.slot != nullptr) reclaim_slot(*entry.slot);
  if (entry.side && !is_sole_owner(*entry.side)) *entry.side = entry.side->clone();
}

void Reducer::begin(std::optional<double> count) {
  const double weight = count.value_or(0) > 0 ? *count : 1;
  if (passes_.partly_cleared && passes_.count > 0) {
    spoil(
        "only some gradients were cleared between passes that came with counts, so no one count "
        "holds for all. Clear them all, or wrap the parts separately");
  }
  if (sums_held_ == 0) passes_.unit = weight;
  scale_ = weight / passes_.unit;
  passes_.count += count.value_or(0);
  passes_.plain = passes_.plain || !count;

  pending_.assign(buckets_.size(), 0);
  activity_.begin_backward();
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    entry.nested_seen = 0;
    activity_.expect(index, entry.nested_guess);
    if (entry.bucket != no_bucket) pending_[entry.bucket] += entry.nested_guess;
  }
  stats_ = {.buckets = buckets_.size()};
  for (const GradientBucket& bucket : buckets_) stats_.bucket_bytes += bucket.flat.nbytes();
}

void Reducer::announce(std::size_t parameter, bool nested) {
  Entry& entry = entries_[parameter];
  const bool was_guessed = nested && entry.nested_seen++ < entry.nested_guess;
  if (was_guessed) return;
  activity_.expect(parameter, 1);
  if (entry.bucket != no_bucket) ++pending_[entry.bucket];
}

Array Reducer::destination(std::size_t parameter) const {
  const Entry& entry = entries_[parameter];
  const bool is_free = can_use_slot(entry) && !entry.slot_filled;
  const bool fits = is_free && entry.slot->dtype() == parameters_[parameter].values.dtype();
  return fits ? *entry.slot : Array();
}

void Reducer::receive(std::size_t parameter, const Array& gradient) {
  Entry& entry = entries_[parameter];
  activity_.expect(parameter, -1);
  if (entry.bucket != no_bucket) --pending_[entry.bucket];
  if (!gradient.defined()) return;

  entry.last_arrival = ++arrivals_;
  if (!entry.has_sum()) ++sums_held_;
  const bool uses_slot = can_use_slot(entry);
  const bool adds = uses_slot ? std::exchange(entry.slot_filled, true) : entry.side != nullptr;
  if (!uses_slot && !adds) entry.side = room_for(gradient);
  const Array& sum = uses_slot ? *entry.slot : *entry.side;
  store(sum, gradient, scale_, adds);
  saw_non_finite_ = saw_non_finite_ || !starts_finite(sum);
}

/// For work that must not keep a bucket or the ledger from leaving, since other ranks wait for
/// them.
template <class Action>
void Reducer::attempt(const Action& action) {
  try {
    action();
  } catch (const std::exception& error) {
    if (!passes_.failure) spoil(error.what());
  }
}

/// From here until wait(), the bucket belongs to the group's thread.
Reducer::Sealed Reducer::seal_next_bucket() {
  const GradientBucket& bucket = buckets_[sent_++];
  const bool travels = !is_compressed(bucket.flat);
  Sealed sealed{travels ? &bucket : nullptr};
  attempt([&] {
    for (const std::size_t member : layout_[bucket.index]) {
      const Entry& entry = entries_[member];
      if (entry.slot_filled) {
        entry.slot->mark_changed();
      } else {
        entry.slot->fill_(0);
      }
    }
    sealed.ready = backend_of(bucket.flat.device()).record();
  });
  activity_.count_sent(sent_);
  if (travels) ++stats_.collectives;
  return sealed;
}

void Reducer::submit(std::function<void()> job) {
  in_flight_.push_back(group_.submit([this, job = std::move(job)] {
    const KeepFailuresDeferred for_flush;
    const std::uint64_t before = handshake_count(group_);
    try {
      job();
    } catch (const std::exception& error) {
      group_.abort(error.what());  // The other ranks may be waiting in what this one skipped.
      throw;
    }
    stats_.exchanges += handshake_count(group_) - before;
  }));
}

void Reducer::send_next_bucket() {
  const Sealed sealed = seal_next_bucket();
  if (sealed.bucket != nullptr) submit([this, sealed] { exchange(sealed, {}); });
}

void Reducer::send_ready_buckets() {
  while (overlaps_ && sent_ + 1 < buckets_.size() && pending_[sent_] == 0) {
    send_next_bucket();
    ++stats_.sent_during_backward;
  }
}

void Reducer::update_guesses() {
  for (Entry& entry : entries_) {
    if (entry.nested_seen < entry.nested_guess && ++entry.steps_overguessed < guess_memory_steps) {
      continue;
    }
    entry.nested_guess = entry.nested_seen;
    entry.steps_overguessed = 0;
  }
}

void Reducer::forget_steps() {
  for (Entry& entry : entries_) entry.steps = 0;
  steps_by_hand_in_a_row_ = 0;
}

/// Adds one to `counter`, and says whether the replicas are then due to be compared. Before the
/// first interval that is at 2, 4, 8 and so on, so that a short run is checked too.
bool Reducer::counts_to_checksum(std::int64_t& counter) const {
  const std::int64_t interval = options_.checksum_interval;
  if (interval <= 0 || group_.size() == 1) return false;
  if (++counter % interval == 0) return true;
  return counter > 1 && counter < interval &&
         std::has_single_bit(static_cast<std::uint64_t>(counter));
}

Ledger Reducer::write_ledger(const std::vector<bool>& trainable) {
  using Figure = Ledger::Figure;
  Ledger ledger(entries_.size(), buffers_.size());
  std::int64_t steps = 0;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    ledger.set(Ledger::Mark::used, index, entry.has_sum());
    ledger.set(Ledger::Mark::late, index, entry.side != nullptr);
    ledger.set(Ledger::Mark::trainable, index, trainable[index]);
    steps = std::max(steps, entry.steps);
  }
  forget_steps();
  buffers_.write_changes(ledger);
  ledger.set(Figure::checksum, 0);
  if (counts_to_checksum(synchronisations_)) {
    attempt([&] { ledger.set(Figure::checksum, checksum(parameters_)); });
  }

  testimony_ = {.failure = passes_.failure, .steps = steps};
  ledger.set(Figure::failed, testimony_.failure.has_value());
  ledger.set(Figure::steps, steps);
  ledger.set(Figure::plain, passes_.plain);
  // A rank whose count is 1 weighs what a rank of plain passes does.
  ledger.set(Figure::weighed, passes_.count != 0 && (passes_.plain || passes_.count != 1));
  return ledger;
}

void Reducer::flush() {
  while (sent_ + 1 < buckets_.size()) send_next_bucket();
  if (!parameters_.empty()) synchronize(parameters_[0].values.device());
}

void Reducer::close(const std::vector<bool>& trainable) {
  try {
    update_guesses();
    while (sent_ + 1 < buckets_.size()) send_next_bucket();
    const Sealed last = buckets_.empty() ? Sealed() : seal_next_bucket();
    // One job does all that is left, so that no Reducer's progress waits on another's.
    submit([this, last, ledger = write_ledger(trainable)] { finish(last, ledger); });
  } catch (const std::exception& error) {
    // Not even a ledger can be sent, so only an abort can release the other ranks.
    group_.abort(error.what());
    fault_ = error.what();
  }
}

std::vector<Array> Reducer::wait() {
  activity_.begin_waiting();
  const OnExit start_afresh([this] {
    forget_sums();
    activity_.end_synchronisation();
  });
  std::exception_ptr failure;
  for (const Work& work : std::exchange(in_flight_, {})) {
    try {
      work.wait();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  if (const auto fault = std::exchange(fault_, {})) fail<GroupError>("backward: {}", *fault);
  return std::move(means_);
}

void Reducer::forget_sums() {
  for (Entry& entry : entries_) {
    entry.slot_filled = false;
    entry.side.reset();
  }
  sums_held_ = 0;
  sent_ = 0;
  passes_ = {};
}

Array Reducer::local_sum(std::size_t parameter) const {
  const Entry& entry = entries_[parameter];
  if (entry.slot_filled) return *entry.slot;
  return entry.side ? *entry.side : Array();
}

void Reducer::set_local_sum(std::size_t parameter, const Array& sum) {
  Entry& entry = entries_[parameter];
  if (sum.defined()) reclaim(parameter);
  if (entry.has_sum()) --sums_held_;
  entry.slot_filled = sum.defined() && entry.bucket != no_bucket;
  entry.side = sum.defined() && !entry.slot_filled ? room_for(sum) : nullptr;
  if (sum.defined()) {
    ++sums_held_;
    store(local_sum(parameter), sum, 1, false);
  } else if (sums_held_ == 0) {
    passes_ = {};  // Nothing is left of them, so their samples no longer count.
  } else {
    passes_.partly_cleared = true;
  }
}

void Reducer::count_step(std::size_t parameter) { ++entries_[parameter].steps; }

void Reducer::compare_replicas(std::string_view op) const {
  if (group_.size() == 1) return;
  const KeepFailuresDeferred since_others_wait;
  if (const auto fault = find_divergence(group_, parameters_))
    fail<GroupError>("{}: {}", op, *fault);
}

void Reducer::compare_before_step(std::size_t parameter) {
  // An optimizer calls this for each of its parameters, and only the first call counts.
  if (entries_[parameter].steps <= steps_by_hand_in_a_row_) return;
  steps_by_hand_in_a_row_ = entries_[parameter].steps;
  if (counts_to_checksum(steps_by_hand_)) compare_replicas("step");
}

void Reducer::compare_as_synchronisation(std::string_view op) {
  forget_steps();
  if (counts_to_checksum(synchronisations_elsewhere_)) compare_replicas(op);
}

}  // namespace lockstep::detail
