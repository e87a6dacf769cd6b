// A round through the scratch has two barriers. Before the first, each rank fills its own slots
// with its terms for the others' lanes. Between them, each works on the slots of its lane. After
// the second, each finds the others' results where it had left its terms.
//
// A slot is thus always written by the core that read it last. Two cores then pass it back and
// forth twice as fast as they do if results have slots of their own.

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include <lockstep/comm/shm/node_reduction.h>

namespace lockstep::detail {
namespace {

/// What a rank touches in one round should stay in its second-level cache.
constexpr std::size_t longest_round = 256 << 10;

std::size_t slot_bytes_for(std::size_t scratch_bytes, std::size_t neighbours) {
  return std::bit_floor(std::min(scratch_bytes, longest_round) / neighbours);
}

}  // namespace

NodeReduction::NodeReduction(GroupState& group, Array flat,
                             const std::optional<Placement>& placement, std::vector<double> scales,
                             Formula formula)
    : node_(group.node),
      flat_(std::move(flat)),
      scales_(std::move(scales)),
      formula_(formula),
      slot_bytes_(slot_bytes_for(group.options.chunk_bytes, node_.size())) {
  if (node_.size() == 1) {
    copies_ = {own({})};
  } else if (placement) {
    for (std::size_t i = 0; i < node_.size(); ++i) {
      copies_.push_back(placement->memory->part(i) + placement->offset);
    }
  }
}

std::vector<IndexRange> NodeReduction::even_lanes(std::size_t count) const {
  std::vector<IndexRange> lanes(node_.size());
  for (std::size_t i = 0; i < count; ++i) lanes[i] = even_part(flat_.numel(), count, i);
  return lanes;
}

/// Calls `round` with the next part of each lane, until all are done.
template <class Round>
void NodeReduction::in_rounds(std::span<const IndexRange> lanes, const Round& round) const {
  const auto step = static_cast<std::int64_t>(slot_bytes_ / bytes(1));
  const std::int64_t longest = std::ranges::max(lanes, {}, &IndexRange::length).length();
  std::vector<IndexRange> parts(lanes.size());
  for (std::int64_t done = 0; done < longest; done += step) {
    for (std::size_t i = 0; i < lanes.size(); ++i) parts[i] = within(lanes[i], {done, done + step});
    round(parts, parts[node_.index()]);
  }
}

void NodeReduction::reduce_in_place(std::optional<std::size_t> root) const {
  const std::vector<IndexRange> lanes = even_lanes(node_.size());
  const std::size_t self = node_.index();
  if (is_direct()) {
    std::vector<std::byte*> results;
    for (std::size_t i = 0; i < node_.size(); ++i) {
      if (root.value_or(i) == i) results.push_back(copies_[i] + bytes(lanes[self].begin));
    }
    return reduce_directly(lanes[self], results);
  }
  const bool receives = root.value_or(self) == self;
  in_rounds(lanes, [&](std::span<const IndexRange> parts, IndexRange part) {
    reduce_through_slots(parts, receives ? own(part) : slot(self, self));
    if (receives) take_results(parts);
  });
}

void NodeReduction::reduce_lanes(std::span<const IndexRange> lanes, std::byte* result) const {
  const IndexRange lane = lanes[node_.index()];
  if (is_direct()) return reduce_directly(lane, {&result, 1});
  in_rounds(lanes, [&](std::span<const IndexRange> parts, IndexRange part) {
    reduce_through_slots(parts, result + bytes(part.begin - lane.begin));
  });
}

void NodeReduction::share_lanes(std::span<const IndexRange> lanes) const {
  const std::size_t self = node_.index();
  if (is_direct()) return share_directly(lanes[self]);
  in_rounds(lanes, [&](std::span<const IndexRange> parts, IndexRange part) {
    node_.barrier();
    for (std::size_t i = 0; i < node_.size(); ++i) {
      if (i != self) std::memcpy(slot(i, self), own(part), bytes(part.length()));
    }
    node_.barrier();
    take_results(parts);
  });
}

void NodeReduction::reduce_directly(IndexRange part, std::span<std::byte* const> results) const {
  std::vector<Term> terms(node_.size());
  for (std::size_t i = 0; i < terms.size(); ++i) {
    terms[i] = {copies_[i] + bytes(part.begin), scales_[i]};
  }
  combine(terms, results, part.length(), formula_);
}

void NodeReduction::share_directly(IndexRange part) const {
  for (std::size_t i = 0; i < node_.size(); ++i) {
    if (i == node_.index()) continue;
    std::memcpy(copies_[i] + bytes(part.begin), own(part), bytes(part.length()));
  }
}

std::size_t NodeReduction::bytes(std::int64_t elements) const {
  return static_cast<std::size_t>(elements) * size_of(flat_.dtype());
}

std::byte* NodeReduction::slot(std::size_t owner, std::size_t lane) const {
  return node_.scratch(owner) + (lane * slot_bytes_);
}

void NodeReduction::reduce_through_slots(std::span<const IndexRange> parts,
                                         std::byte* result) const {
  const std::size_t self = node_.index();
  std::vector<Term> terms(node_.size());
  std::vector<std::byte*> results(node_.size());
  for (std::size_t i = 0; i < node_.size(); ++i) {
    if (i != self) std::memcpy(slot(self, i), own(parts[i]), bytes(parts[i].length()));
    terms[i] = {i == self ? own(parts[i]) : slot(i, self), scales_[i]};
    results[i] = i == self ? result : slot(i, self);
  }
  node_.barrier();
  combine(terms, results, parts[self].length(), formula_);
  node_.barrier();
}

void NodeReduction::take_results(std::span<const IndexRange> parts) const {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (i == node_.index()) continue;
    std::memcpy(own(parts[i]), slot(node_.index(), i), bytes(parts[i].length()));
  }
}

}  // namespace lockstep::detail
