// What this machine knows of the network. An address is its numeric text, IPv4 or IPv6.
#pragma once

#include <string>
#include <vector>

namespace lockstep::detail::control {

inline constexpr const char* loopback_address = "127.0.0.1";

/// One address of an interface that is up.
struct InterfaceAddress {
  std::string interface;
  std::string address;
  bool is_loopback = false;
  bool is_link_local = false;
};
/// IPv4 addresses come first.
std::vector<InterfaceAddress> interface_addresses();
std::vector<std::string> interface_names();

std::string host_name();
/// The host's addresses, if any. IPv4 comes first, since most builds of Open MPI speak no other.
std::vector<std::string> resolve(const std::string& host);
/// "HOST:PORT", with brackets around an IPv6 address.
std::string with_port(const std::string& host, int port);

bool is_loopback(const std::string& address);
bool is_own(const std::string& address);
/// The address that this machine would send from. Empty if it has no route. Nothing is sent.
std::string source_towards(const std::string& address);
/// The name of the interface that has that source address, or empty.
std::string interface_towards(const std::string& address);
/// A TCP port that nothing on this machine uses at the moment.
int free_port();

}  // namespace lockstep::detail::control
