#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <optional>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/comm/watchdog/addresses.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr std::size_t most_hosts = 16;

std::optional<std::string> host_of(const sockaddr& address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (address.sa_family == AF_INET) {
    const in_addr& number = reinterpret_cast<const sockaddr_in&>(address).sin_addr;
    return inet_ntop(AF_INET, &number, text.data(), text.size());
  }
  if (address.sa_family != AF_INET6) return std::nullopt;
  const in6_addr& number = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
  if (IN6_IS_ADDR_LINKLOCAL(&number)) return std::nullopt;
  return fmt::format("[{}]", inet_ntop(AF_INET6, &number, text.data(), text.size()));
}

/// Of one interface, or of all but loopback. Those of IPv4 come first.
std::vector<std::string> own_hosts(const std::optional<std::string>& interface) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_with_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<std::string> hosts;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const bool is_wanted =
        interface ? *interface == entry->ifa_name : (entry->ifa_flags & IFF_LOOPBACK) == 0;
    if (!is_wanted || (entry->ifa_flags & IFF_UP) == 0 || entry->ifa_addr == nullptr) continue;
    if (const auto host = host_of(*entry->ifa_addr)) hosts.push_back(*host);
  }
  std::ranges::stable_partition(hosts, [](const std::string& host) { return host.front() != '['; });
  return hosts;
}

}  // namespace

std::uint64_t network_stack_id() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  struct stat name_space{};
  stat("/proc/self/ns/net", &name_space);
  return std::hash<std::string>()(boot + std::to_string(name_space.st_ino));
}

Hosts hosts_for_other_machines() {
  const std::optional<std::string> interface = environment_text("LOCKSTEP_INTERFACE");
  std::vector<std::string> hosts = own_hosts(interface);
  if (interface) {
    if (hosts.empty()) fail("has no address on LOCKSTEP_INTERFACE '{}'", *interface);
    return {hosts.front(), {hosts.front()}};
  }
  hosts.resize(std::min(hosts.size(), most_hosts));
  return {"[::]", hosts};  // gRPC takes this for IPv4 too, also where there is no IPv6.
}

void drop_own_addresses(std::vector<std::string>& addresses) {
  std::vector<std::string> own = own_hosts(std::nullopt);
  own.emplace_back(loopback);
  std::erase_if(addresses, [&](const std::string& address) {
    return std::ranges::count(own, address.substr(0, address.rfind(':'))) > 0;
  });
}

}  // namespace lockstep::detail::watchdog
