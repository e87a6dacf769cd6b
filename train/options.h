#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include <lockstep/array/device.h>
#include <lockstep/array/dtype.h>
#include <lockstep/reducer/parameter_sharding.h>
#include <lockstep/reducer/wire.h>

namespace lockstep::train {

enum class ScheduleKind { cosine, constant };

/// The settings of a run. Each has a flag of its name, and an empty path means none.
struct Options {
  std::filesystem::path data;
  /// Training ends at whichever of these comes first. With neither it lasts one epoch.
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> steps;
  std::int64_t batch_size = 128;  ///< Over all ranks.
  double lr = 1e-3;
  ScheduleKind schedule = ScheduleKind::cosine;
  double dropout = 0;
  std::uint64_t seed = 0;
  bool shuffle = true;
  bool eval = true;
  std::optional<int> threads;                ///< For each rank.
  std::vector<Device> devices = {Device()};  ///< For each rank. Batches go to the first.
  std::filesystem::path init;
  std::filesystem::path save;
  std::filesystem::path report;
  std::filesystem::path metrics;
  std::filesystem::path checkpoint_dir;
  std::optional<std::int64_t> checkpoint_every;  ///< In steps. By default, each epoch.
  int checkpoint_keep = 3;
  /// Deterministic micro-batches in each batch: the same bits on any number of ranks up to this.
  std::optional<int> shards;
  Wire wire = Wire::float32;  ///< For DdpOptions.
  std::filesystem::path trace;
  /// A rank takes its part of a batch in passes of at most this many samples.
  std::optional<std::int64_t> micro_batch_size = {};
  /// With bfloat16, Run::backward() and evaluation call the model under Autocast.
  Dtype precision = Dtype::float32;
  std::optional<std::int64_t> warmup_steps = {};  ///< By default 100 for cosine, and else 0.
  bool drop_last = false;
  int loader_threads = 1;
  /// Leave frozen weights out of the saved state. See SavedState::add_without_frozen().
  bool checkpoint_skip_frozen = false;
  ParameterSharding sharding = ParameterSharding::none;  ///< For DdpOptions.
};

}  // namespace lockstep::train
