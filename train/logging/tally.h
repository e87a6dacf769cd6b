// What failures have cost a job under `lockstep run`, counted across its restarts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include <lockstep/base/file.h>
#include <lockstep/comm/control/job_folder.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

struct RestartCosts {
  int restarts = 0;
  std::int64_t steps_redone = 0;  ///< Those that had begun, and whose results were lost.
  /// The share of the time since the job's first step that went to steps that were kept, and to the
  /// evaluations and saves between them.
  double useful_share = 1;
};

/// The first rank of each machine keeps the figures in the launcher's folder, at every step.
class RestartTally {
 public:
  /// A collective. `folder` is the run's folder of states, which tells a job's runs apart.
  RestartTally(const Group&, const std::filesystem::path& folder, std::int64_t first_step);

  void begin_step() { advance(0, 1); }
  void end_step();
  RestartCosts costs() const;

 private:
  /// All are doubles, so that ranks can exchange them as an array. The first three order them.
  struct Figures {
    auto operator<=>(const Figures&) const = default;

    double world = -1;
    double steps = 0;
    double in_flight = 0;
    double steps_timed = 0;
    double useful_seconds = 0;
    double steps_redone = 0;
    double began = 0;  ///< Seconds since the epoch, since the next world may be on other machines.
  };

  void advance(double steps, double in_flight);

  std::optional<control::JobFolder> job_ = control::JobFolder::from_environment();
  Descriptor file_;
  Figures figures_;
  double latest_ = 0;  ///< The time of the last advance.
  bool has_trained_ = false;
};

}  // namespace lockstep::detail
