#pragma once

#include <cstdint>

#include <lockstep/array/array.h>

namespace lockstep::detail {

/// The arithmetic of PowerSGD for one matrix M on one rank: a step of power iteration that finds
/// `left` and `right` with M ≈ leftᵀ right. Each is linear in M, so ranks can sum them in its
/// place.
///
/// All arrays are contiguous float32 on "cpu". M is [rows, columns], `left` is [rank, rows] and
/// `right` is [rank, columns].
struct LowRank {
  /// With no error, and a basis drawn from the seed alone.
  LowRank(const Shape& matrix, std::int64_t rank, std::uint64_t basis_seed);

  /// Makes `matrix` share * matrix + error, and finds its term of `left`.
  void find_left(const Array& matrix, float share, const Array& left) const;
  /// Makes the summed `left` orthonormal, and finds this rank's term of `right`.
  static void find_right(const Array& matrix, const Array& left, const Array& right);
  /// Keeps what this rank's term misses of `matrix`, and starts the next step from the summed one.
  void learn(const Array& matrix, const Array& left, const Array& own_right,
             const Array& right) const;
  /// matrix = leftᵀ right
  static void expand(const Array& left, const Array& right, const Array& matrix);

  Array error;  ///< What this rank has yet to send.
  Array basis;  ///< The last `right`, with rows of length 1.
  std::uint64_t seed;
};

}  // namespace lockstep::detail
