#include <memory>
#include <utility>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/reducer/core/buckets.h>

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

Buckets::Buckets(std::span<const NamedArray> parameters, Layout layout, const Group& group)
    : layout_(std::move(layout)), slots_(parameters.size()), pending_(layout_.size()) {
  // One allocation serves all, since each costs a few exchanges and a mapping for every peer.
  std::int64_t total = 0;
  for (const auto& members : layout_) total += align(slot_offsets(parameters, members).back());
  const Device device = parameters.empty() ? Device() : parameters[0].values.device();
  const Array memory = group.allocate_shared({total}, Dtype::uint8, device);

  buckets_.reserve(layout_.size());
  std::int64_t start = 0;
  for (const auto& members : layout_) {
    const std::vector<std::int64_t> offsets = slot_offsets(parameters, members);
    const Dtype dtype = sum_dtype(parameters[members[0]].values);
    // Each view has its own version counter, so a write to one gradient leaves the others valid.
    const auto view = [&](std::int64_t offset, const Shape& shape) {
      return Array::wrap(memory.data<std::byte>() + start + offset, shape, dtype,
                         ArrayAccess::storage(memory), memory.device());
    };
    const std::int64_t elements = offsets.back() / static_cast<std::int64_t>(size_of(dtype));
    buckets_.push_back({.index = buckets_.size(), .flat = view(0, {elements})});
    GradientBucket& bucket = buckets_.back();
    bucket.slots.reserve(members.size());
    for (const std::size_t member : members) {
      const auto& [name, values] = parameters[member];
      bucket.slots.push_back({name, view(offsets[bucket.slots.size()], values.shape())});
      slots_[member] = {bucket.index, &bucket.slots.back().gradient};
    }
    start += align(offsets.back());
  }
}

std::size_t Buckets::bytes() const {
  std::size_t total = 0;
  for (const GradientBucket& bucket : buckets_) total += bucket.flat.nbytes();
  return total;
}

void Buckets::reclaim(std::size_t parameter) {
  if (slots_[parameter].gradient == nullptr) return;
  Array& view = *slots_[parameter].gradient;
  const auto is_shared = [&] { return ArrayAccess::storage(view).use_count() > 1; };
  if (!is_shared()) return;
  // Kernels that a stream has yet to run hold the storage too, and it must not move under them.
  if (Backend& backend = backend_of(view.device()); backend.stream() != nullptr) {
    backend.record()->block_until_reached();
    if (!is_shared()) return;
  }
  const std::shared_ptr<Storage> lent = ArrayAccess::storage(view);
  const std::shared_ptr<Storage> copy = ArrayAccess::storage(raw_bytes(lent).clone());
  view = Array::wrap(view.data(), view.shape(), view.dtype(), lent->owner, view.device());
  lent->data = copy->data;
  // The bucket stays alive too, for whoever has taken its address from data().
  lent->owner = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<Storage>>>(
      std::move(lent->owner), copy);
}

void Buckets::reset() {
  pending_.assign(size(), 0);
  sent_ = 0;
}

}  // namespace lockstep::detail
