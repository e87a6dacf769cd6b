#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include <lockstep/array/compute.h>
#include <lockstep/comm/host_reduction.h>
#include <lockstep/comm/nccl_reduction.h>
#include <lockstep/comm/reduction.h>
#include <lockstep/comm/staging.h>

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
bool is_for_nccl(const Card& card, const Segment& segment) {
  return suits_nccl(segment) && card.gpu == segment.array.device().index();
}

Card card_for_segments(const Call& call, std::span<const Segment> segments, Weight weight = {}) {
  Card card{call, weight};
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
std::optional<Placement> place_when_ready(const Neighbourhood& node, const Segment& segment) {
  const Array& array = segment.array;
  if (array.device().kind() != Device::Kind::cpu || !array.is_contiguous()) return std::nullopt;
  std::optional<Placement> placement = node.locate(array);
  if (placement && segment.ready) segment.ready->block_until_reached();
  return placement;
}

void stage_in_place(GroupState& group, const Segment& segment, const Agreement& agreement,
                    const std::optional<Placement>& placement = {}) {
  const HostCopy host({segment.array, segment.ready});
  reduce_on_host(group, {host.values(), segment.op, segment.weighted}, agreement, placement);
  host.write_back();
}

/// The reduction, on "cpu". The segment stays as it is.
Array stage_aside(GroupState& group, const Segment& segment, const Agreement& agreement) {
  Array copy = Array::empty(segment.array.shape(), segment.array.dtype());
  copy.copy_(HostCopy({segment.array, segment.ready}).values());
  reduce_on_host(group, {copy, segment.op}, agreement);
  return copy;
}

/// The reduction of a list of segments, some on the host and some by NCCL.
class SegmentExchange {
 public:
  SegmentExchange(GroupState& group, const Call& call, std::span<const Segment> segments,
                  Weight weight)
      : group_(group), segments_(segments), card_(card_for_segments(call, segments, weight)) {
    for (const Segment& segment : segments) {
      const auto& found = placements_.emplace_back(place_when_ready(group.node, segment));
      card_.placement = digest_with(card_.placement, found ? found->allocation : 0);
      card_.placement = digest_with(card_.placement, found ? found->offset : 0);
    }
  }

  /// Returns the total count.
  double run() {
    double total_count = 0;
    group_.run(card_, [&](const Agreement& agreement) {
      total_count = agreement.total_count;
      reduce_all(agreement);
    });
    return total_count;
  }

 private:
  void reduce_all(const Agreement& agreement) {
    const auto placed_alike = [&](const Card& other) { return other.placement == card_.placement; };
    if (!std::ranges::all_of(agreement.neighbours, placed_alike)) {
      std::ranges::fill(placements_, std::nullopt);
    }
    NcclTeam* team = group_.teams.find(agreement);
    std::vector<ScaledSegment> for_nccl;
    for (std::size_t i = 0; i < segments_.size(); ++i) {
      if (team != nullptr && is_for_nccl(card_, segments_[i])) {
        for_nccl.push_back(with_factor(group_, segments_[i], agreement, card_.weight));
      } else {
        stage_in_place(group_, segments_[i], agreement, placements_[i]);
      }
    }
    const auto in_place = [](const auto& placement) { return placement.has_value(); };
    if (std::ranges::any_of(placements_, in_place)) group_.node.barrier();
    if (team != nullptr) all_reduce_on_gpus(*team, for_nccl);
  }

  GroupState& group_;
  std::span<const Segment> segments_;
  Card card_;
  std::vector<std::optional<Placement>> placements_;
};

}  // namespace

double reduce_segments(GroupState& group, const Call& call, std::span<const Segment> segments,
                       Weight weight) {
  double total_count = weight.count;
  if (group.link.size() == 1) {
    group.run(call, [&] {
      for (const Segment& segment : segments) weigh_alone(segment, weight);
    });
  } else {
    // The turn starts early, since a job ahead of this one may yet allocate shared memory.
    group.queue->run_in_turn(
        [&] { total_count = SegmentExchange(group, call, segments, weight).run(); });
  }
  return total_count;
}

void reduce_to_root(GroupState& group, const Call& call, const Segment& segment, int root) {
  group.run(card_for_segments(call, {&segment, 1}), [&](const Agreement& agreement) {
    if (group.link.size() == 1) return;
    const bool is_root = group.link.rank() == root;
    if (NcclTeam* team = group.teams.find(agreement)) {
      reduce_on_gpus(*team, with_factor(group, segment, agreement), root, is_root);
    } else if (is_root) {
      stage_in_place(group, segment, agreement);
    } else {
      stage_aside(group, segment, agreement);
    }
  });
}

void reduce_into_parts(GroupState& group, const Call& call, const Segment& segment,
                       const Group::Sizes& sizes, const Array& part) {
  group.run(card_for_segments(call, {&segment, 1}), [&](const Agreement& agreement) {
    const int rank = group.link.rank();
    if (group.link.size() == 1) {
      part.copy_(segment.array);
    } else if (NcclTeam* team = group.teams.find(agreement)) {
      reduce_scatter_on_gpus(*team, with_factor(group, segment, agreement), sizes, rank, part);
    } else {
      const std::int64_t begin = std::reduce(sizes.begin(), sizes.begin() + rank);
      fill_from_host(part,
                     stage_aside(group, segment, agreement).slice(0, begin, begin + sizes[rank]));
    }
  });
}

}  // namespace lockstep::detail
