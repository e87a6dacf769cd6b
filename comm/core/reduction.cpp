#include <algorithm>
#include <optional>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/reduction.h>
#include <lockstep/comm/core/staging.h>
#include <lockstep/comm/mpi/transport.h>
#include <lockstep/comm/nccl/reduction.h>

namespace lockstep::detail {
namespace {

/// In a group of one, only the weights change anything, and the device applies them in its order.
void weigh_alone(const Segment& segment, Weight weight) {
  if (!segment.weighted || weight.scale == weight.count) return;
  const Array& array = segment.array;
  if (weight.scale == 0) return array.fill_(0);
  const Array scaled = array.to(promote(array.dtype(), Dtype::float32));
  map_into("all_reduce", scaled, functor::Mul{}, scaled, constant_beside(scaled, weight.scale));
  map_into("all_reduce", array, functor::Div{}, scaled,
           constant_beside(scaled, weight.count != 0 ? weight.count : 1));
}

/// A team has one GPU of each rank: that of the first segment that suits NCCL.
bool is_for_nccl(const CallDescriptor& card, const Segment& segment) {
  return suits_nccl(segment) && card.gpu == segment.array.device().index();
}

CallDescriptor card_for_segments(const Call& call, std::span<const Segment> segments,
                                 Weight weight = {}) {
  CallDescriptor card{call, weight};
  for (const Segment& segment : segments) {
    if (!card.gpu && suits_nccl(segment)) card.gpu = segment.array.device().index();
    card.on_gpu = digest_with(card.on_gpu, is_for_nccl(card, segment) ? 1 : 0);
  }
  return card;
}

ScaledSegment with_factor(const GroupState& group, const Segment& segment,
                          const Agreement& agreement, Weight weight = {}) {
  if (!segment.weighted && segment.op != ReduceOp::mean) return {segment};
  const double scale = segment.weighted ? weight.scale : 1;
  return {segment, scale / divisor_of(segment, agreement, group.link.size())};
}

/// Neighbours read a placed segment as soon as the handshake ends, so this waits for its values.
std::optional<Placement> place_when_ready(const NodeGroup& node, const Segment& segment) {
  const Array& array = segment.array;
  if (array.device().kind() != Device::Kind::cpu || !array.is_contiguous()) return std::nullopt;
  std::optional<Placement> placement = node.locate(array);
  if (placement && segment.ready) segment.ready->block_until_reached();
  return placement;
}

/// One collective on a list of segments: its handshake, and what must be known before that.
class SegmentExchange {
 public:
  SegmentExchange(GroupState& group, const Call& call, std::span<const Segment> segments,
                  Weight weight = {})
      : group_(group), segments_(segments), card_(card_for_segments(call, segments, weight)) {}

  /// Calls `body` after the handshake, with the team if there is one.
  template <class Body>
  void run(const Body& body) {
    // The turn starts early, since a job ahead of this one may yet allocate shared memory.
    group_.queue->run_in_turn([&] {
      place_segments();
      group_.run(card_, [&](const Agreement& agreement) {
        const auto alike = [&](const CallDescriptor& other) {
          return other.placement == card_.placement;
        };
        if (!std::ranges::all_of(agreement.neighbours, alike)) {
          std::ranges::fill(placements_, std::nullopt);
        }
        body(agreement, group_.teams.find(agreement));
      });
    });
  }

  CallDescriptor& card() { return card_; }

  /// Segment `index`, with its values taken from `copy`.
  HostSegment on_host(std::size_t index, const HostCopy& copy) const {
    HostSegment segment{segments_[index], placements_[index]};
    segment.array = copy.values();
    return segment;
  }

 private:
  void place_segments() {
    for (const Segment& segment : segments_) {
      const auto& found = placements_.emplace_back(place_when_ready(group_.node, segment));
      card_.placement = digest_with(card_.placement, found ? found->allocation : 0);
      card_.placement = digest_with(card_.placement, found ? found->offset : 0);
    }
  }

  GroupState& group_;
  std::span<const Segment> segments_;
  CallDescriptor card_;
  std::vector<std::optional<Placement>> placements_;
};

std::vector<IndexRange> parts_in_elements(const Array& rows, const Group::Sizes& sizes) {
  const std::int64_t row_length = rows.shape().with(0, 1).numel();
  std::vector<IndexRange> parts;
  std::int64_t end = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back({end, end + (size * row_length)});
    end = parts.back().end;
  }
  return parts;
}

}  // namespace

double reduce_segments(GroupState& group, const Call& call, std::span<const Segment> segments,
                       Weight weight, std::optional<double> settled_count) {
  double total_count = weight.count;
  if (group.link.size() == 1) {
    group.run(call, [&] {
      for (const Segment& segment : segments) weigh_alone(segment, weight);
    });
    return total_count;
  }
  SegmentExchange exchange(group, call, segments, weight);
  exchange.card().settled_count = settled_count;
  exchange.run([&](const Agreement& agreement, NcclTeam* team) {
    total_count = agreement.total_count;
    std::vector<ScaledSegment> for_nccl;
    std::vector<HostCopy> copies;
    std::vector<HostSegment> for_host;
    for (std::size_t i = 0; i < segments.size(); ++i) {
      const Segment& segment = segments[i];
      if (team != nullptr && is_for_nccl(exchange.card(), segment)) {
        for_nccl.push_back(with_factor(group, segment, agreement, weight));
      } else {
        const HostCopy& copy = copies.emplace_back(Payload{segment.array, segment.ready});
        for_host.push_back(exchange.on_host(i, copy));
      }
    }
    all_reduce_on_host(group, for_host, agreement);
    for (const HostCopy& copy : copies) copy.write_back();
    if (team != nullptr) all_reduce_on_gpus(*team, for_nccl);
  });
  return total_count;
}

void reduce_to_root(GroupState& group, const Call& call, const Segment& segment, int root) {
  if (group.link.size() == 1) return group.run(call, [] {});
  const bool is_root = group.link.rank() == root;
  SegmentExchange exchange(group, call, {&segment, 1});
  exchange.run([&](const Agreement& agreement, NcclTeam* team) {
    if (team != nullptr) {
      return reduce_on_gpus(*team, with_factor(group, segment, agreement), root, is_root);
    }
    const HostCopy copy({segment.array, segment.ready});
    reduce_on_host(group, exchange.on_host(0, copy), agreement, root);
    if (is_root) copy.write_back();
  });
}

void reduce_into_parts(GroupState& group, const Call& call, const Segment& segment,
                       const Group::Sizes& sizes, const Array& part) {
  if (group.link.size() == 1) return group.run(call, [&] { part.copy_(segment.array); });
  SegmentExchange exchange(group, call, {&segment, 1});
  exchange.run([&](const Agreement& agreement, NcclTeam* team) {
    if (team != nullptr) {
      return reduce_scatter_on_gpus(*team, with_factor(group, segment, agreement), sizes,
                                    group.link.rank(), part);
    }
    const HostCopy copy({segment.array, segment.ready});
    const bool is_on_host = part.device() == Device();
    const Array result = is_on_host ? part : Array::empty(part.shape(), part.dtype());
    reduce_scatter_on_host(group, exchange.on_host(0, copy), agreement,
                           parts_in_elements(segment.array, sizes), result);
    if (!is_on_host) fill_from_host(part, result);
  });
}

}  // namespace lockstep::detail
