#include <algorithm>
#include <exception>
#include <map>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/hash.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/section.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t slice_alignment = 64;
/// A gather_in_place() goes in batches of about this size, which bounds the memory for staging.
constexpr std::size_t bytes_in_a_gather = std::size_t{16} << 20;

void check(const Segment& segment) {
  const Array& array = segment.array;
  if (!array.is_contiguous()) {
    fail("all_reduce: a segment must be contiguous, not of shape {} and strides {}", array.shape(),
         array.strides());
  }
  if (segment.weighted && (segment.op != ReduceOp::sum || !is_floating(array.dtype()))) {
    fail("all_reduce: a weighted segment must be a sum of floating-point values; this one is {}",
         array.dtype());
  }
  require_writable("all_reduce", array);
}

/// The call names the first segment in full, and a digest stands for the whole list.
Call call_on_segments(std::span<const Segment> segments) {
  Call call{Call::Kind::all_reduce};
  std::uint64_t layout = 0;
  for (const Segment& segment : segments) {
    const Call own = call_on(call.kind, segment.array, segment.op);
    check(segment);
    if (!call.dtype) call = own;
    layout = digest_with(layout, segment.array.numel());
    layout = digest_with(layout, static_cast<std::uint64_t>(segment.array.dtype()));
    layout = digest_with(layout, static_cast<std::uint64_t>(segment.op));
    layout = digest_with(layout, segment.weighted ? 1 : 0);
    layout = digest_with(layout, static_cast<std::uint64_t>(segment.travels_as.value_or(Dtype{})));
  }
  call.layout = layout;
  return call;
}

Group::Sizes slice_lengths(const Array& flat, int ranks) {
  Group::Sizes lengths(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    lengths[rank] = range_of_rank(flat.numel(), ranks, rank).length();
  }
  return lengths;
}

/// Gathers straight into each array, unless the transport cannot receive on its device.
void gather_batch(const Link& link, Transport& transport, std::span<const Array> flats) {
  std::vector<GatherBuffers> all;
  for (const Array& flat : flats) {
    const Device device = transport.buffer_device(flat.device());
    GatherBuffers& buffers = all.emplace_back();
    buffers.own = slice_of_rank(flat, link.size(), link.rank()).to(device);
    buffers.joined =
        device == flat.device() ? flat : Array::empty(flat.shape(), flat.dtype(), device);
    buffers.sizes = slice_lengths(flat, link.size());
    flat.mark_changed();
  }
  wait(transport.all_gather(all, record_beside(all.back().joined)));
  for (std::size_t i = 0; i < flats.size(); ++i) {
    if (all[i].joined.device() != flats[i].device()) flats[i].copy_(all[i].joined);
  }
}

void gather_in_batches(const Link& link, Transport& transport, std::span<const Array> flats) {
  while (!flats.empty()) {
    std::size_t count = 0;
    for (std::size_t bytes = 0; count < flats.size() && bytes < bytes_in_a_gather; ++count) {
      bytes += flats[count].nbytes();
    }
    gather_batch(link, transport, flats.first(count));
    flats = flats.subspan(count);
  }
}

}  // namespace

double all_reduce_segments(const Group& group, std::span<const Segment> segments, Weight weight,
                           std::optional<double> settled_count) {
  const Call call = call_on_segments(segments);
  if (group.size() > 1 || weight.scale != weight.count) {
    for (const Segment& segment : segments) segment.array.mark_changed();
  }
  std::vector<Segment> ordered(segments.begin(), segments.end());
  for (Segment& segment : ordered) {
    if (!segment.ready && group.size() > 1) segment.ready = record_beside(segment.array);
  }
  return GroupAccess::state(group).all_reduce(
      {.call = call, .weight = weight, .settled_count = settled_count}, ordered);
}

IndexRange range_of_rank(std::int64_t elements, int ranks, int rank) {
  const IndexRange blocks = even_part(divide_up(elements, slice_alignment), ranks, rank);
  return {std::min(blocks.begin * slice_alignment, elements),
          std::min(blocks.end * slice_alignment, elements)};
}

Array slice_of_rank(const Array& flat, int ranks, int rank) {
  const IndexRange range = range_of_rank(flat.numel(), ranks, rank);
  return flat.slice(0, range.begin, range.end);
}

void gather_in_place(const Group& group, std::span<const Array> flats, Call::Kind kind,
                     std::uint64_t contents) {
  std::map<Dtype, std::vector<Array>> by_dtype;
  for (const Array& flat : flats) by_dtype[flat.dtype()].push_back(flat);

  GroupState& state = GroupAccess::state(group);
  for (const auto& entry : by_dtype) {
    const std::vector<Array>& alike = entry.second;
    std::uint64_t layout = contents;
    for (const Array& flat : alike) layout = digest_with(layout, flat.numel());
    const Call call{.kind = kind, .dtype = entry.first, .layout = layout};
    state.run(describe(call, alike.front().device()), [&](const Agreement& agreement) {
      gather_in_batches(*state.link, state.transport_for(agreement), alike);
    });
  }
}

double reduce_scatter_slices(const Group& group, std::span<const Array> flats,
                             std::span<const Array> slices, Weight weight, std::uint64_t contents) {
  for (const Array& flat : flats) contents = digest_with(contents, flat.nbytes());
  CallDescriptor descriptor =
      describe({.kind = Call::Kind::scatter_gradients, .layout = contents}, flats[0].device());
  descriptor.weight = weight;
  const EventHandle ready = record_beside(flats[0]);
  GroupState& state = GroupAccess::state(group);
  double total_count = 0;
  state.run(descriptor, [&](const Agreement& agreement) {
    total_count = agreement.total_count;
    for (std::size_t i = 0; i < flats.size(); ++i) {
      wait(state.transport_for(agreement).reduce_scatter(
          {.array = flats[i], .weighted = true, .ready = ready},
          slice_lengths(flats[i], group.size()), slices[i], agreement));
    }
  });
  return total_count;
}

std::vector<std::string> all_gather_text(const Group& group, const std::string& text) {
  const std::vector<std::uint8_t> bytes(text.begin(), text.end());
  const auto [joined, sizes] =
      group.all_gather_with_sizes(Array::from_vector(bytes, {std::ssize(bytes)}));
  std::vector<std::string> texts;
  const char* next = joined.data<char>();
  for (const std::int64_t size : sizes) {
    texts.emplace_back(next, next + size);
    next += size;
  }
  return texts;
}

int node_count(const Group& group) { return GroupAccess::state(group).host->node_count(); }

bool has_fixed_order_of_sums(const Group& group) {
  return node_count(group) == 1 || !GroupAccess::state(group).link->options().uses_mpi_collectives;
}

WaitLimit::WaitLimit(Group group, double seconds, std::string reason) : group_(std::move(group)) {
  GroupAccess::state(group_).link->limit_waits(Seconds(seconds), std::move(reason));
}

WaitLimit::~WaitLimit() { GroupAccess::state(group_).link->limit_waits(Seconds::max(), {}); }

bool is_broken(const Group& group) { return GroupAccess::state(group).link->broken(); }

std::uint64_t handshake_count(const Group& group) {
  return GroupAccess::state(group).link->sequence();
}

Array allocate_common(const Group& group, std::size_t bytes) {
  if (node_count(group) > 1) return {};
  const Array own = group.allocate_shared(
      {divide_up(static_cast<std::int64_t>(bytes), group.size())}, Dtype::uint8);
  return GroupAccess::state(group).host->all_parts_of(own);
}

void run_on_common_memory(const Group& group, Call::Kind kind,
                          const std::function<void(const WaitForPeers&)>& work) {
  GroupState& state = GroupAccess::state(group);
  const WaitForPeers wait_for_peers = [&](const std::function<bool()>& condition) {
    if (condition()) return;
    const Span span(SpanKind::blocked, "collective", name_of(kind));
    state.link->wait_until(condition);
  };
  state.run_untimed({Call{kind}}, [&](const Agreement&) { work(wait_for_peers); });
}

std::string name_in_group(const Group& group, int rank) {
  return GroupAccess::state(group).link->name_of(rank);
}

int first_rank_on_machine(const Group& group) {
  const std::vector<int>& machines = GroupAccess::state(group).link->membership().machines;
  return static_cast<int>(std::ranges::find(machines, machines[group.rank()]) - machines.begin());
}

void on_one_rank(const Group& group, int rank, const std::function<void()>& action) {
  std::string message;
  std::int64_t length = -1;  // No failure.
  try {
    if (group.rank() == rank) {
      const Section section("reading or writing files");
      action();
    }
  } catch (const std::exception& error) {
    message = error.what();
    length = std::ssize(message);
  }
  group.broadcast(Array::wrap(&length, {}, Dtype::int64), rank);
  if (length < 0) return;
  message.resize(length);
  group.broadcast(Array::wrap(message.data(), {length}, Dtype::uint8), rank);
  throw Error(message);
}

}  // namespace lockstep::detail
