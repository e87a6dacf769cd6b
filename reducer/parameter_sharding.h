#pragma once

#include <string>

namespace lockstep {

/// What the ranks of a wrapper divide among themselves. See docs/sharding.md.
enum class ParameterSharding {
  none,
  /// Gradients and optimizer state (ZeRO-2). Weights are gathered once after each step, and kept.
  gradients,
  /// Weights too (ZeRO-3). They are gathered for each use, and freed after it.
  full,
  /// As `full` among the ranks of a machine. Each machine holds a replica.
  hybrid,
};

std::string to_string(ParameterSharding);

}  // namespace lockstep
