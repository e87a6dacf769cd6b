// One algorithm serves every layout: reduce within each node, then between nodes, then share the
// result. Each element is computed by one rank and copied to the others, so all get the same bits.

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include <lockstep/comm/mpi/transport.h>
#include <lockstep/comm/mpi/tree_reduction.h>
#include <lockstep/comm/shm/node_reduction.h>

namespace lockstep::detail {
namespace {

Array flattened(const Array& contiguous) { return contiguous.reshape({contiguous.numel()}); }

bool adds(const Segment& segment) {
  return segment.op == ReduceOp::sum || segment.op == ReduceOp::mean;
}

Formula formula_of(const GroupState& group, const Segment& segment, const Agreement& agreement) {
  return {segment.array.dtype(), segment.op, divisor_of(segment, agreement, group.link.size())};
}

/// It finishes the reduction only if there is no other node.
NodeReduction within_node(GroupState& group, const HostSegment& segment,
                          const Agreement& agreement) {
  std::vector<double> scales;
  scales.reserve(agreement.neighbours.size());
  for (const CallDescriptor& card : agreement.neighbours) {
    scales.push_back(segment.weighted ? card.weight.scale : 1);
  }
  Formula formula = formula_of(group, segment, agreement);
  if (group.node.node_count() > 1) formula.divisor = 1;
  return {group, flattened(segment.array), segment.placement, std::move(scales), formula};
}

/// A copy in float32, if a partial sum would be stored between nodes where 16 bits would round it.
HostSegment wide_enough(const GroupState& group, const HostSegment& segment) {
  const int nodes = group.node.node_count();
  const bool stores_sums =
      segment.weighted || nodes < group.link.size() || nodes > group.options.fan_in;
  if (!adds(segment) || size_of(segment.array.dtype()) != 2 || !stores_sums) return segment;
  HostSegment wide = segment;
  wide.array = segment.array.to(Dtype::float32);
  wide.placement.reset();
  return wide;
}

/// One segment's way from the ranks of a node to the network, and back.
class Crossing {
 public:
  Crossing(GroupState& group, const HostSegment& segment, const Agreement& agreement)
      : segment_(wide_enough(group, segment)),
        formula_(formula_of(group, segment_, agreement)),
        local_(within_node(group, segment_, agreement)),
        lanes_(local_.even_lanes(group.node.lane_count())),
        own_(lanes_[group.node.index()]) {}

  /// The segment's array, or a wider copy of it.
  const Array& values() const { return segment_.array; }
  Array own_lane() const { return flattened(values()).slice(0, own_.begin, own_.end); }

  /// Has the node's sum of this rank's lane put in `sums`: now, or as the network comes to need it.
  Lane collect(const Array& sums) const {
    Lane lane{sums, formula_};
    if (adds(segment_) && formula_.dtype == Dtype::float32) lane.travels_as = segment_.travels_as;
    if (!local_.is_direct()) {
      local_.reduce_lanes(lanes_, sums.data<std::byte>());
      return lane;
    }
    lane.before_sending = [this, sums](IndexRange part) {
      std::byte* result = sums.data<std::byte>() + (part.begin * size_of(sums.dtype()));
      local_.reduce_directly(within(own_, part), {&result, 1});
    };
    return lane;
  }

  /// As collect(), for a lane that the node's other ranks are to get. Call share_rest() afterwards.
  Lane collect_and_share() const {
    Lane lane = collect(own_lane());
    if (local_.is_direct()) {
      lane.on_arrival = [this](IndexRange part) { local_.share_directly(within(own_, part)); };
    }
    return lane;
  }

  void share_rest() const {
    if (!local_.is_direct()) local_.share_lanes(lanes_);
  }

 private:
  HostSegment segment_;
  Formula formula_;
  NodeReduction local_;
  std::vector<IndexRange> lanes_;
  IndexRange own_;
};

/// All the segments go through the network together, so a small one adds no round trip.
void all_reduce_across_nodes(GroupState& group, std::span<const HostSegment> segments,
                             const Agreement& agreement) {
  std::deque<Crossing> crossings;
  std::vector<Lane> lanes;
  lanes.reserve(segments.size());
  for (const HostSegment& segment : segments) {
    lanes.push_back(crossings.emplace_back(group, segment, agreement).collect_and_share());
  }
  NetworkReduction(group).all_reduce(lanes);
  for (std::size_t i = 0; i < segments.size(); ++i) {
    crossings[i].share_rest();
    const Array& array = segments[i].array;
    if (crossings[i].values().dtype() != array.dtype()) array.copy_(crossings[i].values());
  }
}

/// `result` may be the segment's array.
void reduce_scatter_across_nodes(GroupState& group, const HostSegment& segment,
                                 const Agreement& agreement, std::span<const IndexRange> parts,
                                 const Array& result) {
  const Crossing crossing(group, segment, agreement);
  const Dtype dtype = crossing.values().dtype();
  const Array sums = Array::empty(crossing.own_lane().shape(), dtype);
  const Array arrivals = dtype == result.dtype() ? result : Array::empty(result.shape(), dtype);
  NetworkReduction network(group);
  network.reduce_scatter(crossing.collect(sums));
  if (segment.placement) group.node.barrier();
  network.deliver(sums, segment.array.numel(), parts, flattened(arrivals));
  if (dtype != result.dtype() && result.numel() > 0) result.copy_(arrivals);
}

}  // namespace

double divisor_of(const Segment& segment, const Agreement& agreement, int ranks) {
  if (segment.op == ReduceOp::mean) return ranks;
  return segment.weighted && agreement.total_count != 0 ? agreement.total_count : 1;
}

void all_reduce_on_host(GroupState& group, std::span<const HostSegment> segments,
                        const Agreement& agreement) {
  if (group.node.node_count() > 1) {
    all_reduce_across_nodes(group, segments, agreement);
  } else {
    for (const HostSegment& segment : segments) {
      within_node(group, segment, agreement).reduce_in_place(std::nullopt);
    }
  }
  const auto is_placed = [](const HostSegment& segment) { return segment.placement.has_value(); };
  if (std::ranges::any_of(segments, is_placed)) group.node.barrier();
}

void reduce_on_host(GroupState& group, const HostSegment& segment, const Agreement& agreement,
                    int root) {
  if (group.node.node_count() > 1) {
    std::vector<IndexRange> parts(group.link.size());
    parts[root] = {0, segment.array.numel()};
    const Array result = flattened(segment.array).slice(0, 0, parts[group.link.rank()].end);
    reduce_scatter_across_nodes(group, segment, agreement, parts, result);
    return;
  }
  within_node(group, segment, agreement).reduce_in_place(root);
  if (segment.placement) group.node.barrier();
}

void reduce_scatter_on_host(GroupState& group, const HostSegment& segment,
                            const Agreement& agreement, std::span<const IndexRange> parts,
                            const Array& result) {
  if (group.node.node_count() > 1) {
    reduce_scatter_across_nodes(group, segment, agreement, parts, result);
    return;
  }
  within_node(group, segment, agreement).reduce_lanes(parts, result.data<std::byte>());
  if (segment.placement) group.node.barrier();
}

}  // namespace lockstep::detail
