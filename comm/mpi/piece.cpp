#include <array>
#include <utility>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/comm/mpi/compression.h>
#include <lockstep/comm/mpi/piece.h>

namespace lockstep::detail {

std::int64_t Packing::unit_length() const { return narrow ? compression_block_length : 1; }

std::size_t Packing::unit_bytes() const {
  return narrow ? compressed_block_bytes(*narrow) : size_of(dtype);
}

Piece::Piece(Array values, Packing packing, Formula formula, int node,
             std::span<const SumTree::Level> route)
    : values_(std::move(values)), packing_(packing), formula_(formula), node_(node), route_(route) {
  packed_ = packing_.narrow
                ? room_for({0, divide_up(values_.numel(), packing_.unit_length())})
                : Array::wrap(values_.data(), {static_cast<std::int64_t>(values_.nbytes())},
                              Dtype::uint8, ArrayAccess::storage(values_));
}

Piece::Trade Piece::trade_terms(std::size_t level) {
  const auto& [kept, sent, terms, own_branch] = route_[level];
  Trade trade;
  for (const auto& [node, part] : sent) {
    pack(part);
    trade.sends.push_back({node, bytes_in(packed_, part)});
  }
  terms_.clear();
  for (std::size_t branch = 0; branch < terms.size(); ++branch) {
    // What this node lacks of its own branch's term arrives beside what it has.
    const Array& term =
        terms_.emplace_back(branch == own_branch ? bytes_in(packed_, kept) : room_for(kept));
    for (const auto& [node, part] : terms[branch]) {
      if (node != node_) trade.receives.push_back({node, bytes_in(term, part, kept.begin)});
    }
  }
  return trade;
}

void Piece::add_terms(std::size_t level) {
  const auto& [kept, sent, legs, own_branch] = route_[level];
  if (kept.length() == 0) return;
  const Array sum = values_in(kept);
  std::vector<Array> arrived = std::exchange(terms_, {});
  if (packing_.narrow) {
    for (const auto& [node, part] : legs[own_branch]) {
      if (node != node_) unpack(bytes_in(packed_, part), values_in(part));
    }
    for (std::size_t branch = 0; branch < arrived.size(); ++branch) {
      const Array wide = branch == own_branch ? sum : Array::empty(sum.shape());
      if (branch != own_branch) unpack(arrived[branch], wide);
      arrived[branch] = wide;
    }
  }

  std::vector<Term> terms;
  terms.reserve(arrived.size());
  for (const Array& term : arrived) terms.push_back({term.data<std::byte>()});
  const bool is_root = level + 1 == route_.size();
  combine(terms, std::array{sum.data<std::byte>()}, sum.numel(),
          {formula_.dtype, formula_.op, is_root ? formula_.divisor : 1});
  if (is_root) pack(kept);
}

Piece::Trade Piece::trade_sums(std::size_t level) const {
  const auto& [kept, sent, terms, own_branch] = route_[level];
  Trade trade;
  for (std::size_t turn = 0; turn < terms.size(); ++turn) {
    for (const auto& [node, part] : terms[(own_branch + turn) % terms.size()]) {
      if (node != node_) trade.sends.push_back({node, bytes_in(packed_, part)});
    }
  }
  for (const auto& [node, part] : sent) trade.receives.push_back({node, bytes_in(packed_, part)});
  return trade;
}

void Piece::unpack_sums() const {
  if (packing_.narrow) unpack(packed_, values_);
}

Array Piece::values_in(IndexRange units) const {
  const std::int64_t unit = packing_.unit_length();
  return values_.slice(0, units.begin * unit, std::min(units.end * unit, values_.numel()));
}

Array Piece::bytes_in(const Array& bytes, IndexRange units, std::int64_t first_unit) const {
  const auto unit = static_cast<std::int64_t>(packing_.unit_bytes());
  return bytes.slice(0, (units.begin - first_unit) * unit, (units.end - first_unit) * unit);
}

Array Piece::room_for(IndexRange units) const {
  return Array::empty({units.length() * static_cast<std::int64_t>(packing_.unit_bytes())},
                      Dtype::uint8);
}

void Piece::pack(IndexRange units) const {
  if (!packing_.narrow) return;
  const Array values = values_in(units);
  compress(*packing_.narrow, values.data<float>(), values.numel(),
           bytes_in(packed_, units).data<std::byte>());
}

void Piece::unpack(const Array& bytes, const Array& values) const {
  decompress(packing_.narrow.value(), bytes.data<std::byte>(), values.numel(),
             values.data<float>());
}

}  // namespace lockstep::detail
