#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>

#include <lockstep/base/file.h>
#include <lockstep/comm/control/network.h>

namespace lockstep::detail::control {
namespace {

std::string text_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

auto look_up(const std::string& host, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_family = AF_UNSPEC, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), "1", &hints, &found) != 0) found = nullptr;
  return std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>(found, freeaddrinfo);
}

bool is_ipv4(const std::string& address) { return address.find(':') == std::string::npos; }

}  // namespace

std::vector<InterfaceAddress> interface_addresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) fail_with_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<InterfaceAddress> found;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    const auto* ipv6 = reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr);
    found.push_back({entry->ifa_name, text_of(entry->ifa_addr),
                     (entry->ifa_flags & IFF_LOOPBACK) != 0,
                     family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr)});
  }
  std::ranges::stable_partition(found, is_ipv4, &InterfaceAddress::address);
  return found;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> resolve(const std::string& host) {
  std::vector<std::string> addresses;
  const auto found = look_up(host, 0);
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(text_of(entry->ai_addr));
  }
  std::ranges::stable_partition(addresses, is_ipv4);
  return addresses;
}

std::string with_port(const std::string& host, int port) {
  return is_ipv4(host) ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

bool is_own(const std::string& address) {
  return is_loopback(address) ||
         std::ranges::count(interface_addresses(), address, &InterfaceAddress::address) > 0;
}

std::string source_towards(const std::string& address) {
  const auto target = look_up(address, AI_NUMERICHOST);
  if (!target) return {};
  const Descriptor probe(socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  const bool has_route = connect(probe.number(), target->ai_addr, target->ai_addrlen) == 0 &&
                         getsockname(probe.number(), source, &size) == 0;
  return has_route ? text_of(source) : std::string();
}

std::string interface_towards(const std::string& address) {
  const std::vector<InterfaceAddress> all = interface_addresses();
  const auto found = std::ranges::find(all, source_towards(address), &InterfaceAddress::address);
  return found != all.end() ? found->interface : "";
}

std::vector<std::string> interface_names() {
  std::set<std::string> names;
  for (const InterfaceAddress& own : interface_addresses()) names.insert(own.interface);
  return {names.begin(), names.end()};
}

int free_port() {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in own{.sin_family = AF_INET};
  socklen_t length = sizeof own;
  auto* address = reinterpret_cast<sockaddr*>(&own);
  if (bind(probe.number(), address, length) != 0 ||
      getsockname(probe.number(), address, &length) != 0) {
    fail_with_errno("find a free port");
  }
  return ntohs(own.sin_port);
}

}  // namespace lockstep::detail::control
