// Where a coordinator listens, and how others find it. Host names play no part: they may resolve to
// loopback, or be the same on all machines.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail::watchdog {

inline constexpr const char* loopback = "127.0.0.1";

/// Equal for just those processes that share a loopback interface.
std::uint64_t network_stack_id();

/// As they stand before ":PORT".
struct Hosts {
  std::string to_listen_on = loopback;
  std::vector<std::string> to_call = {loopback};
};

/// For a job that spans machines: every interface, or the one that LOCKSTEP_INTERFACE names.
Hosts hosts_for_other_machines();
/// Drops the addresses that would lead back to this machine, as that of a container bridge may.
void drop_own_addresses(std::vector<std::string>& addresses);

}  // namespace lockstep::detail::watchdog
