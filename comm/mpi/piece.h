#pragma once

#include <optional>
#include <span>
#include <vector>

#include <lockstep/comm/core/combine.h>
#include <lockstep/comm/mpi/sum_tree.h>

namespace lockstep::detail {

/// How values travel between nodes: one by one as they are, or narrowed in blocks. Either is a
/// *unit*, and the tree deals in whole units.
struct Packing {
  std::int64_t unit_length() const;
  std::size_t unit_bytes() const;

  Dtype dtype;
  std::optional<Dtype> narrow;  ///< Only for float32.
};

/// A run of values on its way up a SumTree and down again. It does the arithmetic, and says which
/// bytes must move in between.
class Piece {
 public:
  struct Parcel {
    int node;
    Array bytes;
  };
  struct Trade {
    std::vector<Parcel> sends;
    std::vector<Parcel> receives;
  };

  /// `values` are flat and contiguous, and are reduced in place.
  Piece(Array values, Packing, Formula, int node, std::span<const SumTree::Level> route);

  // Going up: each level's terms are traded, and then added.
  Trade trade_terms(std::size_t level);
  void add_terms(std::size_t level);
  // Coming down: only bytes move, so all nodes end with the same bits.
  Trade trade_sums(std::size_t level) const;
  void unpack_sums() const;

 private:
  Array values_in(IndexRange units) const;
  Array bytes_in(const Array& bytes, IndexRange units, std::int64_t first_unit = 0) const;
  Array room_for(IndexRange units) const;
  void pack(IndexRange units) const;
  void unpack(const Array& bytes, const Array& values) const;

  Array values_;
  Packing packing_;
  Formula formula_;
  int node_;
  std::span<const SumTree::Level> route_;
  Array packed_;              ///< All the units, as bytes. Unless narrowed, the values themselves.
  std::vector<Array> terms_;  ///< As they arrive from each of the other branches.
};

}  // namespace lockstep::detail
