// What this machine knows of the network. An address is its numeric text, IPv4 or IPv6.
#pragma once

#include <string>
#include <vector>

namespace lockstep::launcher {

inline constexpr const char* loopback_address = "127.0.0.1";

std::string host_name();
/// IPv4 first, since that is all that most builds of Open MPI speak. Empty if it has none.
std::vector<std::string> resolve(const std::string& host);
/// "HOST:PORT", with brackets around an IPv6 address.
std::string with_port(const std::string& host, int port);

bool is_loopback(const std::string& address);
bool is_own(const std::string& address);
/// The address that this machine would send from. Empty if it has no route. Nothing is sent.
std::string source_towards(const std::string& address);
/// The name of the interface that has that source address, or empty.
std::string interface_towards(const std::string& address);
/// Those that are up and have an address.
std::vector<std::string> interface_names();

}  // namespace lockstep::launcher
