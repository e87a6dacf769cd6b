// The watchdogs of this process, from its first group to its exit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep::detail::watchdog {

/// The blocking collectives with which ranks set up a watchdog, before they have a group.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual void broadcast(std::span<std::byte>, int root) const = 0;
  /// `all` has room for the bytes of every rank, in the order of the ranks.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all) const = 0;
};

struct Watch {
  std::uint64_t network = 0;  ///< The same on all ranks of one communicator, and on no others.
  std::uint64_t job = 0;      ///< Names their watchdog. 0 if they have none.
  /// False if it has yet to reach some machine, so that waits need a limit of their own.
  bool has_all_ranks = false;
};

/// A blocking collective. Ranks that already share a watchdog keep it. If one cannot be set up,
/// one rank warns, and all go on without.
Watch watch_over(const Bootstrap&);
/// Shows a process with no peers in `lockstep status`, if it lives for more than a moment.
void watch_alone();

/// Sends a heartbeat at once. If it leads to a verdict, that stands when this returns.
void report_now();
/// Advances this rank's stage, and if that is news, reports it at once.
void report_stage(Stage, const std::string& ending = "");

}  // namespace lockstep::detail::watchdog
