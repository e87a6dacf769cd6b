// One algorithm serves every layout: reduce within each node, then between nodes, then share the
// result. Each element is computed by one rank and copied to the others, so all get the same bits.

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include <lockstep/comm/combine.h>
#include <lockstep/comm/host_reduction.h>
#include <lockstep/comm/parts.h>

namespace lockstep::detail {
namespace {

Array slice(const Array& flat, Part part) { return flat.slice(0, part.begin, part.end); }

/// Each of `ranks` receives one part from all the others, reduces it, and sends the result back.
void reduce_over_network(Link& link, std::span<const int> ranks, const Array& flat,
                         Formula formula) {
  const std::size_t own_index = std::ranges::find(ranks, link.rank()) - ranks.begin();
  const Array own = slice(flat, even_part(flat.numel(), ranks.size(), own_index));

  std::vector<Message> their_parts;
  std::vector<Message> their_terms;
  std::vector<Message> results;
  std::vector<Term> terms;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const Array term = i == own_index ? own : Array::empty(own.shape(), own.dtype());
    terms.push_back({term.data<std::byte>()});
    if (i == own_index) continue;
    their_parts.push_back({ranks[i], slice(flat, even_part(flat.numel(), ranks.size(), i))});
    their_terms.push_back({ranks[i], term});
    results.push_back({ranks[i], own});
  }
  link.exchange(their_parts, their_terms);
  combine(terms, std::array{own.data<std::byte>()}, own.numel(), formula);
  link.exchange(results, their_parts);
}

/// The reduction of one segment, after the handshake.
class Reduction {
 public:
  Reduction(GroupState& group, const Segment& segment, const Agreement& agreement)
      : group_(group),
        node_(group.node),
        segment_(segment),
        agreement_(agreement),
        element_bytes_(size_of(segment.array.dtype())) {}

  /// With a placement, the neighbours may still be writing when this returns.
  void run(const std::optional<Placement>& placement) const {
    const Array flat = segment_.array.reshape({segment_.array.numel()});
    // Nodes must cut alike, and one cannot know whether another has to stage.
    const bool in_one_piece = node_.node_count() == 1 && (placement || node_.size() == 1);
    const std::int64_t step =
        in_one_piece ? flat.numel()
                     : static_cast<std::int64_t>(group_.options.chunk_bytes / element_bytes_);
    std::vector<std::byte*> copies(node_.size());
    for (std::int64_t begin = 0; begin < flat.numel(); begin += step) {
      const Array chunk = slice(flat, {begin, std::min(begin + step, flat.numel())});
      const bool staged = !placement && node_.size() > 1;
      for (std::size_t i = 0; i < copies.size(); ++i) {
        if (staged) copies[i] = node_.scratch(i);
        if (placement) copies[i] = placement->memory->part(i) + placement->offset + bytes(begin);
      }
      copies[node_.index()] = chunk.data<std::byte>();
      staged ? reduce_through_scratch(chunk, copies) : reduce_own_lane(chunk, copies);
    }
  }

 private:
  std::size_t bytes(std::int64_t elements) const {
    return static_cast<std::size_t>(elements) * element_bytes_;
  }

  Part own_lane(const Array& chunk) const {
    if (node_.lane().empty()) return {};
    return even_part(chunk.numel(), node_.lane_count(), node_.index());
  }

  void reduce_through_scratch(const Array& chunk, std::span<std::byte* const> copies) const {
    const Part lane = own_lane(chunk);
    const auto copy_other_lanes = [&](const std::byte* from, std::byte* to) {
      std::memcpy(to, from, bytes(lane.begin));
      std::memcpy(to + bytes(lane.end), from + bytes(lane.end), bytes(chunk.numel() - lane.end));
    };
    std::byte* scratch = node_.scratch(node_.index());
    copy_other_lanes(chunk.data<std::byte>(), scratch);
    node_.barrier();
    reduce_own_lane(chunk, copies);
    node_.barrier();
    copy_other_lanes(scratch, chunk.data<std::byte>());
  }

  /// `copies` says where each neighbour's copy of the chunk is.
  void reduce_own_lane(const Array& chunk, std::span<std::byte* const> copies) const {
    const Part lane = own_lane(chunk);
    if (lane.length() == 0) return;
    std::vector<Term> terms;
    std::vector<std::byte*> outputs;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      outputs.push_back(copies[i] + bytes(lane.begin));
      terms.push_back({outputs[i], segment_.weighted ? agreement_.neighbours[i].weight.scale : 1});
    }
    const Formula formula{chunk.dtype(), segment_.op,
                          divisor_of(segment_, agreement_, group_.link.size())};
    if (node_.node_count() == 1) {
      combine(terms, outputs, lane.length(), formula);
      return;
    }
    std::byte* own = outputs[node_.index()];
    combine(terms, {&own, 1}, lane.length(), {formula.dtype, formula.op});
    reduce_over_network(group_.link, node_.lane(), slice(chunk, lane), formula);
    for (std::byte* output : outputs) {
      if (output != own) std::memcpy(output, own, bytes(lane.length()));
    }
  }

  GroupState& group_;
  Neighbourhood& node_;
  const Segment& segment_;
  const Agreement& agreement_;
  std::size_t element_bytes_;
};

/// Whether a partial sum would be stored on its way between nodes, where 16 bits would round it.
bool needs_widening(const GroupState& group, const Segment& segment) {
  const bool adds = segment.op == ReduceOp::sum || segment.op == ReduceOp::mean;
  const int nodes = group.node.node_count();
  return adds && size_of(segment.array.dtype()) == 2 && nodes > 1 &&
         (segment.weighted || nodes < group.link.size());
}

}  // namespace

double divisor_of(const Segment& segment, const Agreement& agreement, int ranks) {
  if (segment.op == ReduceOp::mean) return ranks;
  return segment.weighted && agreement.total_count != 0 ? agreement.total_count : 1;
}

void reduce_on_host(GroupState& group, const Segment& segment, const Agreement& agreement,
                    const std::optional<Placement>& placement) {
  if (!needs_widening(group, segment)) {
    Reduction(group, segment, agreement).run(placement);
    return;
  }
  const Segment wide{segment.array.to(Dtype::float32), segment.op, segment.weighted};
  Reduction(group, wide, agreement).run(std::nullopt);
  segment.array.copy_(wide.array);
}

}  // namespace lockstep::detail
