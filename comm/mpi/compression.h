// Gradient compression: float32 values in 16 bits each, while they travel between nodes.
#pragma once

#include <cstddef>
#include <cstdint>

#include <lockstep/array/dtype.h>

namespace lockstep::detail {

/// Values are compressed in blocks of this many. A block of float16 starts with a power of two that
/// scales it, so it has the range of float32. In both dtypes, what is finite stays finite.
constexpr std::int64_t compression_block_length = 256;

constexpr std::size_t compressed_block_bytes(Dtype narrow) {
  return (2 * compression_block_length) + (narrow == Dtype::float16 ? sizeof(float) : 0);
}

/// A last block that is not full is padded.
void compress(Dtype narrow, const float* values, std::int64_t count, std::byte* blocks);
void decompress(Dtype narrow, const std::byte* blocks, std::int64_t count, float* values);

}  // namespace lockstep::detail
