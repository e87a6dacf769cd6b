#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/train/evaluation.h>

namespace lockstep::detail {

/// What --report writes. docs/training.md describes the fields.
struct Report {
  std::vector<double> losses;
  std::vector<double> step_seconds;
  std::optional<train::Evaluation> test;
  // One for each rank.
  std::vector<std::int64_t> peak_rss_kib;
  std::vector<std::int64_t> parameter_checksums;
};

/// What is unknown or not finite becomes null, since JSON has no other way to say it.
std::string to_json(const Report&);

/// The CRC-32 of their bytes.
std::uint32_t checksum(const Tensors&);

}  // namespace lockstep::detail
