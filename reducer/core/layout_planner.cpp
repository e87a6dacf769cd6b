#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include <lockstep/reducer/core/layout_planner.h>

namespace lockstep::detail {
namespace {

constexpr std::size_t smallest_bucket = 256 << 10;
constexpr std::size_t largest_bucket = 16 << 20;
constexpr std::size_t bucket_on_one_machine = 1 << 20;
/// NCCL needs large messages to fill its links. This is PyTorch's size too.
constexpr std::size_t bucket_on_gpus = 25 << 20;
/// What a sleeping thread adds to an all-reduce, which a measurement that spins does not see.
constexpr Seconds time_to_wake{100e-6};

/// The largest size up to `bytes`, if any is that small.
std::size_t bucket_size_up_to(std::size_t bytes) {
  std::size_t size = smallest_bucket;
  while (size < largest_bucket && 4 * size <= bytes) size *= 4;
  return size;
}

/// With fewer than four buckets, there is little to overlap.
std::size_t ceiling_for(std::size_t total_bytes) { return bucket_size_up_to(total_bytes / 4); }

double fastest_all_reduce(const Group& group, const Array& array, int tries) {
  Seconds fastest = Seconds::max();
  for (int attempt = 0; attempt < tries; ++attempt) {
    const Stopwatch stopwatch;
    group.all_reduce(array);
    fastest = std::min(fastest, stopwatch.elapsed());
  }
  return fastest.count();
}

/// A collective, with one answer for all ranks.
LinkSpeed measure_link(const Group& group) {
  const Array probe = Array::zeros({1 << 18});
  std::array seconds{fastest_all_reduce(group, probe.slice(0, 0, group.size()), 8),
                     fastest_all_reduce(group, probe, 2)};
  group.all_reduce(Array::wrap(seconds.data(), {2}, Dtype::float64), ReduceOp::max);
  const auto [small, large] = seconds;
  return {Seconds(small), static_cast<double>(probe.nbytes()) / std::max(large - small, large / 4)};
}

std::size_t measured_bucket_bytes(const Group& group, std::size_t total_bytes) {
  if (ceiling_for(total_bytes) == smallest_bucket) return smallest_bucket;
  return bucket_bytes_for(measure_link(group), total_bytes);
}

std::vector<std::size_t> last_first(const std::vector<bool>& is_chosen) {
  std::vector<std::size_t> order;
  for (std::size_t index = is_chosen.size(); index-- > 0;) {
    if (is_chosen[index]) order.push_back(index);
  }
  return order;
}

}  // namespace

std::size_t guessed_bucket_bytes(std::size_t total_bytes) {
  return bucket_size_up_to(total_bytes / 64);
}

std::size_t bucket_bytes_for(LinkSpeed link, std::size_t total_bytes) {
  // A bucket should keep the link busy for four times as long as it then idles.
  const double wanted = 4 * (link.latency + time_to_wake).count() * link.bytes_per_second;
  std::size_t size = smallest_bucket;
  while (size < ceiling_for(total_bytes) && static_cast<double>(size) < wanted) size *= 4;
  return size;
}

LayoutPlanner::LayoutPlanner(std::span<const NamedArray> parameters, std::size_t bucket_bytes,
                             bool may_measure, bool on_gpus, const Group& group)
    : parameters_(parameters),
      on_gpus_(on_gpus),
      has_network_(node_count(group) > 1),
      measures_link_(has_network_ && may_measure && bucket_bytes == 0),
      state_{.usages = std::vector<Usage>(parameters.size()), .bucket_bytes = bucket_bytes} {}

std::size_t LayoutPlanner::bytes_of(std::span<const std::size_t> chosen) const {
  std::size_t bytes = 0;
  for (const std::size_t index : chosen) bytes += slot_bytes(parameters_[index].values);
  return bytes;
}

/// Each bucket has one dtype, and buckets are numbered in the order in which they fill.
Layout LayoutPlanner::fill_buckets(std::span<const std::size_t> order) const {
  struct OpenBucket {
    std::vector<std::size_t> members;
    std::size_t bytes = 0;
    std::size_t last_place = 0;
  };
  std::map<Dtype, OpenBucket> open;
  std::map<std::size_t, std::vector<std::size_t>> by_last_place;
  for (std::size_t place = 0; place < order.size(); ++place) {
    const Array& values = parameters_[order[place]].values;
    OpenBucket& bucket = open[values.dtype()];
    bucket.members.push_back(order[place]);
    bucket.bytes += slot_bytes(values);
    bucket.last_place = place;
    if (bucket.bytes < state_.bucket_bytes) continue;
    by_last_place[place] = std::exchange(bucket, {}).members;
  }
  for (auto& [dtype, bucket] : open) {
    if (!bucket.members.empty()) by_last_place[bucket.last_place] = std::move(bucket.members);
  }

  Layout layout;
  for (auto& [place, members] : by_last_place) layout.push_back(std::move(members));
  return layout;
}

Layout LayoutPlanner::first_layout(const std::vector<bool>& trainable) {
  const std::vector<std::size_t> order = last_first(trainable);
  if (state_.bucket_bytes == 0) {
    state_.bucket_bytes =
        has_network_ ? guessed_bucket_bytes(bytes_of(order)) : bucket_on_one_machine;
    if (on_gpus_) {
      state_.bucket_bytes = std::clamp(bytes_of(order) / 4, bucket_on_one_machine, bucket_on_gpus);
    }
  }
  return fill_buckets(order);
}

std::optional<Layout> LayoutPlanner::revise(const Ledger& ledger, const Buckets& buckets,
                                            const Group& group) {
  bool changes = false;
  bool any_used = false;
  std::vector<bool> wants_slot(parameters_.size());
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    Usage& usage = state_.usages[index];
    const bool has_slot = buckets.slot(index) != nullptr;
    const bool is_used = ledger.get(Ledger::Flag::used, index);
    const bool is_live = is_used || ledger.get(Ledger::Flag::trainable, index);
    usage.steps_frozen = is_live ? 0 : usage.steps_frozen + 1;
    // Patience doubles with each unfreezing, so that freezing in turns soon stops the rebuilding.
    if (is_live && !has_slot) usage.patience *= 2;
    wants_slot[index] = is_live || (has_slot && usage.steps_frozen < usage.patience);
    changes = changes || wants_slot[index] != has_slot;
    any_used = any_used || is_used;
  }
  const bool is_first_order = any_used && !std::exchange(state_.follows_arrivals, true);
  if (!changes && !is_first_order) return std::nullopt;

  std::vector<std::uint64_t> arrivals(parameters_.size());
  // Subtracting 1 turns "never" into the latest time of all.
  std::ranges::transform(state_.usages, arrivals.begin(),
                         [](const Usage& usage) { return usage.last_arrival - 1; });
  group.broadcast(Array::wrap(arrivals.data(), {std::ssize(arrivals)}, Dtype::int64), 0);
  std::vector<std::size_t> order = last_first(wants_slot);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) { return arrivals[index]; });

  if (is_first_order && measures_link_) {
    state_.bucket_bytes = measured_bucket_bytes(group, bytes_of(order));
  }
  Layout layout = fill_buckets(order);
  if (layout == buckets.layout()) return std::nullopt;
  return layout;
}

}  // namespace lockstep::detail
