#pragma once

#include <cstdint>

namespace lockstep::detail {

/// Folds `value` into a digest, which starts as 0. It is fast and not cryptographic.
constexpr std::uint64_t digest_with(std::uint64_t digest, std::uint64_t value) {
  constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  const std::uint64_t mixed = (digest + value + 1) * golden_ratio;
  return mixed ^ (mixed >> 32);
}

}  // namespace lockstep::detail
