// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

#include <array>
#include <cstdint>

namespace lockstep::detail {

using RandomBits = std::array<std::uint32_t, 4>;

constexpr std::uint64_t join_words(std::uint32_t low, std::uint32_t high) {
  return low | std::uint64_t{high} << 32;
}

constexpr RandomBits philox(std::uint64_t key, std::uint64_t counter_low,
                            std::uint64_t counter_high) {
  constexpr auto low = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
  constexpr auto high = [](std::uint64_t word) { return static_cast<std::uint32_t>(word >> 32); };
  RandomBits bits{low(counter_low), high(counter_low), low(counter_high), high(counter_high)};
#if !defined(__CUDACC__)
#pragma GCC unroll 10
#endif
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * bits[0];
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * bits[2];
    bits = {high(second) ^ bits[1] ^ (low(key) + round * 0x9E3779B9), low(second),
            high(first) ^ bits[3] ^ (high(key) + round * 0xBB67AE85), low(first)};
  }
  return bits;
}

/// The random bits for one op. They are counter-based, so any thread can compute any block.
struct Draw {
  std::uint64_t key;
  std::uint64_t tag;

  constexpr RandomBits block(std::uint64_t number) const { return philox(key, number, tag); }
};

}  // namespace lockstep::detail
