#include <algorithm>
#include <cmath>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/reducer/core/accumulator.h>

namespace lockstep::detail {
namespace {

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

std::unique_ptr<Array> side_buffer_for(const Array& gradient) {
  return std::make_unique<Array>(
      Array::empty(gradient.shape(), sum_dtype(gradient), gradient.device()));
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

void Accumulator::begin_pass(std::optional<double> count) {
  if (passes_.is_partly_cleared && passes_.count > 0) {
    mark_failed(
        "only some gradients were cleared between passes that came with counts, so no one count "
        "holds for all. Clear them all, or wrap the parts separately");
  }
  const double pass_weight = count.value_or(0) > 0 ? *count : 1;
  if (is_empty()) passes_.unit = pass_weight;
  passes_.scale = pass_weight / passes_.unit;
  passes_.count += count.value_or(0);
  passes_.has_plain = passes_.has_plain || !count;
}

Array Accumulator::destination(std::size_t parameter) const {
  const Array* slot = buckets_.open_slot(parameter);
  const bool is_free = slot != nullptr && !entries_[parameter].is_in_slot;
  return is_free && slot->dtype() == parameters_[parameter].values.dtype() ? *slot : Array();
}

Array Accumulator::lend_sum(std::size_t parameter) {
  const Array* slot = buckets_.open_slot(parameter);
  Entry& entry = entries_[parameter];
  entry.is_lent = slot != nullptr && entry.is_in_slot && passes_.scale == 1 &&
                  slot->dtype() == parameters_[parameter].values.dtype();
  return entry.is_lent ? *slot : Array();
}

void Accumulator::add(std::size_t parameter, const Array& gradient) {
  Entry& entry = entries_[parameter];
  if (!entry.has_sum()) ++sums_held_;
  const Array* slot = buckets_.open_slot(parameter);
  const bool adds = slot != nullptr ? std::exchange(entry.is_in_slot, true) : is_late(parameter);
  if (slot == nullptr && !adds) entry.side = side_buffer_for(gradient);
  const Array& total = slot != nullptr ? *slot : *entry.side;
  if (!std::exchange(entry.is_lent, false)) store(total, gradient, passes_.scale, adds);
  saw_non_finite_ = saw_non_finite_ || !starts_finite(total);
}

void Accumulator::mark_failed(const std::string& reason) {
  if (!passes_.failure) passes_.failure = reason;
}

Array Accumulator::sum(std::size_t parameter) const {
  const Entry& entry = entries_[parameter];
  if (entry.is_in_slot) return *buckets_.slot(parameter);
  return entry.side ? *entry.side : Array();
}

void Accumulator::replace(std::size_t parameter, const Array& sum) {
  Entry& entry = entries_[parameter];
  if (entry.has_sum()) --sums_held_;
  entry = {};
  if (!sum.defined()) {
    passes_.is_partly_cleared = true;
    if (is_empty()) passes_ = {};
    return;
  }
  ++sums_held_;
  // A gradient that no pass has made, such as one from before the wrapping, has no count.
  if (!has_samples()) passes_.has_plain = true;
  buckets_.reclaim(parameter);
  entry.is_in_slot = buckets_.slot(parameter) != nullptr;
  if (!entry.is_in_slot) entry.side = side_buffer_for(sum);
  store(this->sum(parameter), sum, 1, false);
}

void Accumulator::reclaim(std::size_t parameter) {
  buckets_.reclaim(parameter);
  const std::unique_ptr<Array>& side = entries_[parameter].side;
  if (side && !is_sole_owner(*side)) *side = side->clone();
}

void Accumulator::complete(const GradientBucket& bucket) const {
  for (const std::size_t parameter : buckets_.layout()[bucket.index]) {
    const Array& slot = *buckets_.slot(parameter);
    if (entries_[parameter].is_in_slot) {
      slot.mark_changed();  // The all-reduce writes through the bucket, which has its own version.
    } else {
      slot.fill_(0);
    }
  }
}

LateSums Accumulator::late_sums() const {
  LateSums sums;
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    if (is_late(parameter)) sums.emplace_hint(sums.end(), parameter, *entries_[parameter].side);
  }
  return sums;
}

void Accumulator::clear() {
  for (Entry& entry : entries_) entry = {};
  sums_held_ = 0;
  passes_ = {};
}

}  // namespace lockstep::detail
