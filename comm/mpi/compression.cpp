// The loops work on bits and have no branches, so that they vectorise.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include <lockstep/array/core/half.h>
#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/comm/mpi/compression.h>

namespace lockstep::detail {
namespace {

using Bits = std::uint32_t;
constexpr Bits sign_mask = 0x8000'0000;
constexpr Bits exponent_mask = 0x7f80'0000;
constexpr int exponent_shift = 23;

/// Keeps a finite value from being rounded up to infinity.
float saturated(float value) {
  constexpr Bits largest_bfloat16 = 0x7f7f'0000;
  const Bits bits = std::bit_cast<Bits>(value);
  const Bits magnitude = bits & ~sign_mask;
  const bool is_too_large = magnitude > largest_bfloat16 && magnitude < exponent_mask;
  return std::bit_cast<float>(is_too_large ? (bits & sign_mask) | largest_bfloat16 : bits);
}

struct BFloat16Block {
  void store(const float* values) {
    for (std::int64_t i = 0; i < compression_block_length; ++i)
      narrow[i] = BFloat16(saturated(values[i]));
  }
  void load(float* values) const { std::copy(narrow.begin(), narrow.end(), values); }

  std::array<BFloat16, compression_block_length> narrow;
};

struct Float16Block {
  /// The largest finite value lands in [2^14, 2^15), as high as rounding allows.
  void store(const float* values) {
    Bits highest = 15 << exponent_shift;  // Any lower, and the unit would be subnormal.
    for (std::int64_t i = 0; i < compression_block_length; ++i) {
      const Bits exponent = std::bit_cast<Bits>(values[i]) & exponent_mask;
      highest = std::max(highest, exponent == exponent_mask ? 0 : exponent);
    }
    unit = std::bit_cast<float>(highest - (14 << exponent_shift));
    const float scale = 1 / unit;
    for (std::int64_t i = 0; i < compression_block_length; ++i) {
      narrow[i] = Float16(saturated(values[i]) * scale);
    }
  }
  void load(float* values) const {
    const float scale = unit;
    for (std::int64_t i = 0; i < compression_block_length; ++i) values[i] = narrow[i] * scale;
  }

  float unit;
  std::array<Float16, compression_block_length> narrow;
};

static_assert(sizeof(BFloat16Block) == compressed_block_bytes(Dtype::bfloat16));
static_assert(sizeof(Float16Block) == compressed_block_bytes(Dtype::float16));

template <class Block>
void compress_as(const float* values, std::int64_t count, std::byte* bytes) {
  cpu::vectorized([=] {
    auto* block = reinterpret_cast<Block*>(bytes);
    std::int64_t done = 0;
    for (; done + compression_block_length <= count; done += compression_block_length) {
      (block++)->store(values + done);
    }
    if (done == count) return;
    std::array<float, compression_block_length> padded{};
    std::copy(values + done, values + count, padded.begin());
    block->store(padded.data());
  });
}

template <class Block>
void decompress_as(const std::byte* bytes, std::int64_t count, float* values) {
  cpu::vectorized([=] {
    const auto* block = reinterpret_cast<const Block*>(bytes);
    std::int64_t done = 0;
    for (; done + compression_block_length <= count; done += compression_block_length) {
      (block++)->load(values + done);
    }
    if (done == count) return;
    std::array<float, compression_block_length> padded;
    block->load(padded.data());
    std::copy_n(padded.begin(), count - done, values + done);
  });
}

}  // namespace

void compress(Dtype narrow, const float* values, std::int64_t count, std::byte* blocks) {
  if (narrow == Dtype::float16) return compress_as<Float16Block>(values, count, blocks);
  compress_as<BFloat16Block>(values, count, blocks);
}

void decompress(Dtype narrow, const std::byte* blocks, std::int64_t count, float* values) {
  if (narrow == Dtype::float16) return decompress_as<Float16Block>(blocks, count, values);
  decompress_as<BFloat16Block>(blocks, count, values);
}

}  // namespace lockstep::detail
