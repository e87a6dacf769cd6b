// How the ranks of a communicator set up a watchdog between them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <lockstep/comm/control/registry.h>
#include <lockstep/comm/watchdog/bootstrap.h>
#include <lockstep/comm/watchdog/watchdog.h>

namespace lockstep::detail::watchdog {

/// What each rank tells all the others first.
struct Arrival {
  std::uint64_t nonce;
  std::uint64_t latest_job;
  std::uint64_t machine;
};

/// One rank's share of a new job.
struct Founded {
  std::unique_ptr<Watchdog> watchdog;
  JobEntry listing;
  int rank = 0;
  bool is_first_on_machine = true;
};

/// A blocking collective. If any rank cannot connect, the lowest warns and all get nothing.
std::optional<Founded> found_job(const Bootstrap&, const std::vector<Arrival>&);

}  // namespace lockstep::detail::watchdog
