#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/state/save_checks.h>

namespace lockstep::detail {
namespace {

enum class Values { finite, infinite, nan };

/// The worst kind of value in this rank's part of a tensor.
Values classify(const Tensor& tensor) {
  const Tensor values(local_part(tensor));
  // A sum takes one quick pass, and is finite only if all its terms are.
  if (std::isfinite(values.sum().item<double>())) return Values::finite;
  if (isnan(values).sum().item<bool>()) return Values::nan;
  return isfinite(values).min().item<bool>() ? Values::finite : Values::infinite;
}

}  // namespace

FiniteCheck::FiniteCheck(const nn::Module& model, Group group, std::int64_t steps)
    : group_(std::move(group)), parameters_(model.parameters()), last_step_(steps - 1) {
  for (const nn::NamedTensor& named : model.named_parameters()) {
    watched_.push_back({named, classify(named.tensor) == Values::infinite});
  }
  for (const nn::NamedTensor& named : model.named_buffers()) {
    const bool is_watched =
        is_floating(named.tensor.dtype()) && classify(named.tensor) != Values::nan;
    if (is_watched) watched_.push_back({named, true});
  }
}

std::uint64_t FiniteCheck::count_writes() const {
  std::uint64_t writes = 0;
  for (const Tensor& parameter : parameters_) writes += array_of(parameter).version();
  return writes;
}

void FiniteCheck::inspect() {
  if (failed_step_ != never) return;
  const auto found = std::ranges::find_if(watched_, [](const Watched& each) {
    const Values worst = classify(each.named.tensor);
    return worst == Values::nan || (worst == Values::infinite && !each.allows_infinity);
  });
  if (found == watched_.end()) return;
  failed_step_ = last_step_;
  failed_name_ = found->named.name;
}

void FiniteCheck::end_step(std::int64_t step, bool has_alarm) {
  last_step_ = step;
  if (has_alarm && alarm_step_ == never) {
    alarm_step_ = step;
    writes_at_alarm_ = count_writes();
    inspect();
  } else if (alarm_step_ != never && count_writes() != writes_at_alarm_) {
    // The weights have been updated since the alarm. That shows whether the bad gradient had been
    // accumulated or skipped.
    inspect();
    if (failed_step_ == never) alarm_step_ = never;
  }
}

std::optional<std::string> FiniteCheck::find_failure() {
  inspect();
  const std::vector<std::int64_t> failures = all_gather_number(group_, failed_step_);
  const auto first_failure = std::ranges::min_element(failures);
  if (*first_failure == never) return std::nullopt;

  const std::string name = all_gather_text(group_, failed_name_)[first_failure - failures.begin()];
  if (*first_failure < 0) return fmt::format("'{}' is not finite before the first step", name);
  std::string text =
      fmt::format("'{}' is not finite after step {}, counting from 0", name, *first_failure);
  const std::vector<std::int64_t> alarms = all_gather_number(group_, alarm_step_);
  const auto first_alarm = std::ranges::min_element(alarms);
  if (*first_alarm > *first_failure) return text;
  const bool is_everywhere = group_.size() > 1 && *first_alarm == std::ranges::max(alarms);
  return fmt::format(
      "{}. The first gradient that was not finite came in step {}, on {}", text, *first_alarm,
      is_everywhere ? "every rank" : fmt::format("rank {}", first_alarm - alarms.begin()));
}

void AccumulationTracker::begin_step() {
  versions_.clear();
  for (const Tensor& parameter : optimizer_.parameters()) {
    versions_.emplace_back(parameter, array_of(parameter).version());
  }
}

bool AccumulationTracker::has_applied_all() const {
  bool has_applied = false;
  for (const auto& [parameter, version] : versions_) {
    const bool is_written = array_of(parameter).version() != version;
    if (!is_written && parameter.grad().defined()) return false;
    has_applied = has_applied || is_written;
  }
  return has_applied;
}

bool AccumulationTracker::is_unfinished(const Group& group) const {
  std::array<bool, 2> flags{};
  auto& [is_unapplied, is_not_finite] = flags;
  for (const auto& [parameter, version] : versions_) {
    const Tensor grad = parameter.grad();
    if (!grad.defined() || array_of(parameter).version() != version) continue;
    is_unapplied = true;
    is_not_finite =
        is_not_finite || logical_not(isfinite(Tensor(local_part(grad)))).sum().item<bool>();
  }
  group.all_reduce(Array::wrap(flags.data(), {2}, Dtype::boolean));
  return is_unapplied && !is_not_finite;
}

}  // namespace lockstep::detail
