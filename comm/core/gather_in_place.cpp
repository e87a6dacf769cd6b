#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include <lockstep/base/hash.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/comm/core/segments.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t slice_alignment = 64;
constexpr std::size_t bytes_in_a_gather = std::size_t{16} << 20;

/// One rank's slices, end to end, which are used up from the front.
class SliceQueue {
 public:
  SliceQueue(std::span<const Array> flats, int ranks, int rank) {
    for (const Array& flat : flats) {
      slices_.push_back(slice_of_rank(flat, ranks, rank));
      length_ += slices_.back().numel();
    }
  }

  std::int64_t length() const { return length_; }

  /// Pairs the next elements with as much of `parcel` as they fill.
  template <class Copy>
  void advance(const Array& parcel, const Copy& copy) {
    for (std::int64_t at = 0; at < parcel.numel() && length_ > 0;) {
      Array& front = slices_.front();
      const std::int64_t count = std::min(front.numel(), parcel.numel() - at);
      copy(front.slice(0, 0, count), parcel.slice(0, at, at + count));
      at += count;
      length_ -= count;
      front = front.slice(0, count, front.numel());
      if (front.numel() == 0) slices_.pop_front();
    }
  }

 private:
  std::deque<Array> slices_;
  std::int64_t length_ = 0;
};

/// Where a rank's parcel of a round lies, and how the parcels then become visible to all.
struct ParcelRoute {
  std::int64_t capacity;
  std::function<Array(int rank, std::int64_t length)> parcel;
  std::function<void()> deliver;
  std::function<void()> next_round = [] {};
};

void pass_parcels(const Group& group, std::span<const Array> flats, const ParcelRoute& route) {
  std::vector<SliceQueue> queues;
  queues.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) queues.emplace_back(flats, group.size(), rank);
  const auto longest = [&] {
    return std::ranges::max_element(queues, {}, &SliceQueue::length)->length();
  };
  while (const std::int64_t length = std::min(route.capacity, longest())) {
    queues[group.rank()].advance(route.parcel(group.rank(), length),
                                 [](const Array& own, const Array& sent) { sent.copy_(own); });
    route.deliver();
    for (int rank = 0; rank < group.size(); ++rank) {
      if (rank == group.rank()) continue;
      queues[rank].advance(route.parcel(rank, length),
                           [](const Array& stale, const Array& got) { stale.copy_(got); });
    }
    route.next_round();
  }
}

/// Rounds take turns with the halves of the scratch, so that each needs only one barrier.
void gather_through_scratch(const Group& group, std::span<const Array> flats, const Call& call) {
  GroupState& state = GroupAccess::state(group);
  const Dtype dtype = flats.front().dtype();
  const std::size_t capacity = state.options.chunk_bytes / 2 / size_of(dtype);
  std::size_t half = 0;
  const ParcelRoute route{.capacity = static_cast<std::int64_t>(capacity),
                          .parcel =
                              [&](int rank, std::int64_t length) {
                                std::byte* start =
                                    state.node.scratch(rank) + (half * capacity * size_of(dtype));
                                return Array::wrap(start, {length}, dtype);
                              },
                          .deliver = [&] { state.node.barrier(); },
                          .next_round = [&] { half = 1 - half; }};
  state.run(call, [&] {
    pass_parcels(group, flats, route);
    state.node.barrier();
  });
}

void gather_through_group(const Group& group, std::span<const Array> flats, const Call& call) {
  GroupAccess::state(group).run(call, [] {});
  const Array& like = flats.front();
  Array own;
  Array all;
  const ParcelRoute route{
      .capacity =
          static_cast<std::int64_t>(bytes_in_a_gather / size_of(like.dtype())) / group.size(),
      .parcel =
          [&](int rank, std::int64_t length) {
            if (rank != group.rank()) return all.slice(0, rank * length, (rank + 1) * length);
            return own = Array::zeros({length}, like.dtype(), like.device());
          },
      .deliver = [&] { all = group.all_gather(own); }};
  pass_parcels(group, flats, route);
}

}  // namespace

Array slice_of_rank(const Array& flat, int ranks, int rank) {
  const std::int64_t blocks = (flat.numel() + slice_alignment - 1) / slice_alignment;
  const IndexRange part = even_part(blocks, ranks, rank);
  return flat.slice(0, std::min(part.begin * slice_alignment, flat.numel()),
                    std::min(part.end * slice_alignment, flat.numel()));
}

void gather_in_place(const Group& group, std::span<const Array> flats, Call::Kind kind,
                     std::uint64_t contents) {
  std::map<Dtype, std::vector<Array>> by_dtype;
  for (const Array& flat : flats) by_dtype[flat.dtype()].push_back(flat);

  const GroupState& state = GroupAccess::state(group);
  for (const auto& [dtype, alike] : by_dtype) {
    const bool uses_scratch = state.node.node_count() == 1 && alike.front().device() == Device() &&
                              state.options.chunk_bytes >= 2 * size_of(dtype);
    std::uint64_t layout = digest_with(contents, uses_scratch ? 1 : 0);
    for (const Array& flat : alike) layout = digest_with(layout, flat.numel());
    const Call call{.kind = kind, .dtype = dtype, .layout = layout};
    (uses_scratch ? gather_through_scratch : gather_through_group)(group, alike, call);
  }
}

}  // namespace lockstep::detail
