#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/plans.h>
#include <lockstep/comm/core/reduction.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/core/staging.h>
#include <lockstep/comm/section.h>

namespace lockstep::detail {
namespace {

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

/// The first segment is spelled out, and a digest stands for the whole list.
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
  return reduce_segments(GroupAccess::state(group), call, ordered, weight, settled_count);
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

int node_count(const Group& group) { return GroupAccess::state(group).node.node_count(); }

WaitLimit::WaitLimit(Group group, double seconds, std::string reason) : group_(std::move(group)) {
  GroupAccess::state(group_).link.limit_waits(Seconds(seconds), std::move(reason));
}

WaitLimit::~WaitLimit() { GroupAccess::state(group_).link.limit_waits(Seconds::max(), {}); }

bool is_broken(const Group& group) { return GroupAccess::state(group).link.broken(); }

std::uint64_t handshake_count(const Group& group) {
  return GroupAccess::state(group).link.sequence();
}

int first_rank_on_machine(const Group& group) {
  const std::vector<int>& machines = GroupAccess::state(group).machines;
  return static_cast<int>(std::ranges::find(machines, machines[group.rank()]) - machines.begin());
}

void on_rank_zero(const Group& group, const std::function<void()>& action) {
  std::string message;
  std::int64_t length = -1;  // No failure.
  try {
    if (group.rank() == 0) {
      const Section section("reading or writing files");
      action();
    }
  } catch (const std::exception& error) {
    message = error.what();
    length = std::ssize(message);
  }
  group.broadcast(Array::wrap(&length, {}, Dtype::int64), 0);
  if (length < 0) return;
  message.resize(length);
  group.broadcast(Array::wrap(message.data(), {length}, Dtype::uint8), 0);
  throw Error(message);
}

}  // namespace lockstep::detail
