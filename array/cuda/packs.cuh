// Vectorised access: a thread takes a pack of 8 adjacent elements, with loads and stores of 16
// bytes.
//
// A pack that is cut short by the end of a row, or whose address is not aligned, is moved element
// by element. So a kernel that is written with packs takes any size and any offset.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include <lockstep/array/cuda/grid.cuh>

namespace lockstep::detail::cuda {

constexpr int pack_size = 8;
using Pack = std::array<float, pack_size>;

constexpr std::int64_t packs_in(std::int64_t elements) { return divide_up(elements, pack_size); }

/// The elements of one pack in a row.
struct PackSpan {
  __device__ PackSpan(std::int64_t pack, std::int64_t row_length)
      : first(pack * pack_size),
        count(row_length - first < pack_size ? static_cast<int>(row_length - first) : pack_size) {}

  std::int64_t first;
  int count;
};

/// The pack of value_at(0) to value_at(7).
template <class ValueAt>
__device__ Pack make_pack(const ValueAt& value_at) {
  Pack pack;
  for (int i = 0; i < pack_size; ++i) pack[i] = value_at(i);
  return pack;
}

/// The sum of term(0) to term(count - 1). The loop has a fixed length, so that it is unrolled and
/// the packs that `term` reads stay in registers.
template <class Term>
__device__ auto pack_sum(int count, const Term& term) {
  decltype(term(0)) sum = 0;
  for (int i = 0; i < pack_size; ++i) sum += i < count ? term(i) : 0;
  return sum;
}

inline bool has_packs(Dtype dtype) { return dtype == Dtype::float32 || dtype == Dtype::bfloat16; }

/// An array of float32 or bfloat16, read and written as packs of float. The choice between the two
/// is made once for a pack, and is the same in every thread.
class Packs {
 public:
  Packs() = default;
  explicit Packs(const Array& array)
      : first_(array.data()), is_narrow_(array.dtype() == Dtype::bfloat16) {}

  /// The places from `count` on hold 0.
  __device__ Pack load(std::int64_t offset, int count) const {
    return is_narrow_ ? load_from(static_cast<const BFloat16*>(first_) + offset, count)
                      : load_from(static_cast<const float*>(first_) + offset, count);
  }

  __device__ float load_one(std::int64_t offset) const {
    return is_narrow_ ? static_cast<float>(static_cast<const BFloat16*>(first_)[offset])
                      : static_cast<const float*>(first_)[offset];
  }

  __device__ void store(std::int64_t offset, int count, const Pack& pack) const {
    if (is_narrow_) {
      store_to(static_cast<BFloat16*>(first_) + offset, count, pack);
    } else {
      store_to(static_cast<float*>(first_) + offset, count, pack);
    }
  }

 private:
  template <class Stored>
  static constexpr int vectors_in_pack = pack_size * sizeof(Stored) / sizeof(uint4);
  template <class Stored>
  using Vectors = std::array<uint4, vectors_in_pack<Stored>>;

  __device__ static bool is_whole(const void* first, int count) {
    return count == pack_size && reinterpret_cast<std::uintptr_t>(first) % sizeof(uint4) == 0;
  }

  template <class Stored>
  __device__ static Pack load_from(const Stored* first, int count) {
    if (!is_whole(first, count)) {
      return make_pack([&](int i) { return i < count ? static_cast<float>(first[i]) : 0.0F; });
    }
    Vectors<Stored> vectors;
    for (int i = 0; i < vectors_in_pack<Stored>; ++i) {
      vectors[i] = reinterpret_cast<const uint4*>(first)[i];
    }
    const auto values = std::bit_cast<std::array<Stored, pack_size>>(vectors);
    return make_pack([&](int i) { return static_cast<float>(values[i]); });
  }

  template <class Stored>
  __device__ static void store_to(Stored* first, int count, const Pack& pack) {
    std::array<Stored, pack_size> values;
    for (int i = 0; i < pack_size; ++i) values[i] = static_cast<Stored>(pack[i]);
    if (is_whole(first, count)) {
      const auto vectors = std::bit_cast<Vectors<Stored>>(values);
      for (int i = 0; i < vectors_in_pack<Stored>; ++i) {
        reinterpret_cast<uint4*>(first)[i] = vectors[i];
      }
    } else {
      for (int i = 0; i < pack_size; ++i) {
        if (i < count) first[i] = values[i];
      }
    }
  }

  void* first_;
  bool is_narrow_;
};

}  // namespace lockstep::detail::cuda
