#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/train/evaluation.h>
#include <lockstep/train/logging/time_split.h>

namespace lockstep::detail {

/// What --report writes. docs/training.md describes the fields.
struct Report {
  std::vector<double> losses;
  std::vector<double> step_seconds;
  std::optional<TimeSplit> time;
  std::optional<train::Evaluation> test;
  // One for each rank.
  std::vector<std::int64_t> peak_rss_kib;
  std::vector<std::int64_t> parameter_checksums;
};

/// Leaves out the first fifth of the steps, in which caches and the allocator warm up.
inline std::span<const double> steady(std::span<const double> steps) {
  return steps.subspan(steps.size() / 5);
}

/// What is unknown or not finite becomes null, since JSON has no other way to say it.
std::string to_json(const Report&);

/// The CRC-32 of their bytes.
std::uint32_t checksum(const Tensors&);

}  // namespace lockstep::detail
