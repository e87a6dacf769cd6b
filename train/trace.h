#pragma once

#include <cstdint>
#include <filesystem>

#include <lockstep/comm/group.h>

namespace lockstep::train {

/// Records when each rank ran each op, bucket, collective and wait, from now until save(). A
/// process has one at a time. Construction and save() are collectives.
class Trace {
 public:
  [[nodiscard]] explicit Trace(Group = Group::world());
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// Rank 0 writes one timeline of all ranks, as JSON that Perfetto opens.
  void save(const std::filesystem::path&);

 private:
  Group group_;
  std::int64_t origin_ns_;  ///< The same moment on every rank, by this machine's clock.
  bool is_recording_ = true;
};

}  // namespace lockstep::train
