#pragma once

#include <bit>
#include <cstdint>
#include <utility>

#include <lockstep/array/core/philox.h>

namespace lockstep::detail {

/// 0 to `count` - 1 in random order, in constant memory. A Feistel network permutes a range of less
/// than four times `count`, and is applied again until the result is below `count` (cycle walking).
class ComputedPermutation {
 public:
  ComputedPermutation(std::int64_t count, Draw draw)
      : count_(count), half_bits_((std::bit_width(count_ - 1) + 1) / 2), draw_(draw) {}

  std::int64_t operator()(std::int64_t place) const {
    std::uint64_t value = scramble(place);
    while (value >= count_) value = scramble(value);
    return static_cast<std::int64_t>(value);
  }

 private:
  std::uint64_t scramble(std::uint64_t value) const {
    constexpr std::uint64_t rounds = 6;
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    std::uint64_t high = value >> half_bits_;
    std::uint64_t low = value & mask;
    for (std::uint64_t round = 0; round < rounds; ++round) {
      high = std::exchange(low, high ^ (draw_.block(low * rounds + round)[0] & mask));
    }
    return high << half_bits_ | low;
  }

  std::uint64_t count_;
  std::uint64_t half_bits_;
  Draw draw_;
};

}  // namespace lockstep::detail
