#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/reducer/core/layout.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t cache_line = 64;

std::int64_t align(std::int64_t bytes) { return divide_up(bytes, cache_line) * cache_line; }

/// Where each member's slot starts, in bytes, and then where the bucket ends. Large slots start on
/// a cache line, for the kernels that write them; small ones are packed, to save traffic.
std::vector<std::int64_t> slot_offsets(std::span<const NamedArray> parameters,
                                       const std::vector<std::size_t>& members) {
  std::vector<std::int64_t> offsets;
  std::int64_t end = 0;
  for (const std::size_t member : members) {
    const auto bytes = static_cast<std::int64_t>(slot_bytes(parameters[member].values));
    end = offsets.emplace_back(bytes >= 16 * cache_line ? align(end) : end) + bytes;
  }
  offsets.push_back(end);
  return offsets;
}

}  // namespace

Layout plan_layout(std::span<const NamedArray> parameters, std::span<const std::size_t> order,
                   std::size_t bucket_bytes) {
  struct Filling {
    std::vector<std::size_t> members;
    std::size_t bytes = 0;
  };
  std::map<Dtype, Filling> open;
  std::map<std::size_t, std::vector<std::size_t>> by_last_place;
  std::map<Dtype, std::size_t> last_place;
  for (std::size_t place = 0; place < order.size(); ++place) {
    const Array& values = parameters[order[place]].values;
    Filling& bucket = open[values.dtype()];
    bucket.members.push_back(order[place]);
    bucket.bytes += slot_bytes(values);
    last_place[values.dtype()] = place;
    if (bucket.bytes >= bucket_bytes) by_last_place[place] = std::exchange(bucket, {}).members;
  }
  for (auto& [dtype, bucket] : open) {
    if (!bucket.members.empty()) by_last_place[last_place[dtype]] = std::move(bucket.members);
  }

  Layout layout;
  for (auto& [place, members] : by_last_place) layout.push_back(std::move(members));
  return layout;
}

std::vector<GradientBucket> allocate_buckets(std::span<const NamedArray> parameters,
                                             const Layout& layout, const Group& group) {
  // One allocation for all, since each costs a few exchanges and a mapping for every peer.
  std::int64_t total = 0;
  for (const auto& members : layout) total += align(slot_offsets(parameters, members).back());
  const Device device = parameters.empty() ? Device() : parameters[0].values.device();
  const Array memory = group.allocate_shared({total}, Dtype::uint8, device);

  std::vector<GradientBucket> buckets;
  std::int64_t start = 0;
  for (const auto& members : layout) {
    const std::vector<std::int64_t> offsets = slot_offsets(parameters, members);
    const Dtype dtype = sum_dtype(parameters[members[0]].values);
    // Each view counts its own writes, so that one gradient's do not show as changes to another.
    const auto view = [&](std::int64_t offset, const Shape& shape) {
      return Array::wrap(memory.data<std::byte>() + start + offset, shape, dtype,
                         ArrayAccess::storage(memory), memory.device());
    };
    const std::int64_t elements = offsets.back() / static_cast<std::int64_t>(size_of(dtype));
    GradientBucket bucket{.index = buckets.size(), .flat = view(0, {elements})};
    for (const std::size_t member : members) {
      const auto& [name, values] = parameters[member];
      bucket.slots.push_back({name, view(offsets[bucket.slots.size()], values.shape())});
    }
    buckets.push_back(std::move(bucket));
    start += align(offsets.back());
  }
  return buckets;
}

void reclaim_slot(Array& slot) {
  const auto is_shared = [&] { return ArrayAccess::storage(slot).use_count() > 1; };
  if (!is_shared()) return;
  // Kernels that a stream has yet to run hold the storage too, and it must not move under them.
  if (Backend& backend = backend_of(slot.device()); backend.stream() != nullptr) {
    backend.record()->block_until_reached();
    if (!is_shared()) return;
  }
  const std::shared_ptr<Storage> lent = ArrayAccess::storage(slot);
  const std::shared_ptr<Storage> copy = ArrayAccess::storage(raw_bytes(lent).clone());
  slot = Array::wrap(slot.data(), slot.shape(), slot.dtype(), lent->owner, slot.device());
  lent->data = copy->data;
  // The bucket stays alive too, for whoever has taken its address from data().
  lent->owner = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<Storage>>>(
      std::move(lent->owner), copy);
}

}  // namespace lockstep::detail
