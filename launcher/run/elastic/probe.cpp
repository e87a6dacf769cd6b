#include <algorithm>

#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/elastic/probe.h>

namespace lockstep::launcher {
namespace {

/// Empty if the endpoint is not this machine's.
std::string listening_address(const Endpoint& endpoint, const std::vector<std::string>& addresses,
                              bool is_told_to) {
  const auto own = std::ranges::find_if(addresses, is_own);
  const bool is_ours = own != addresses.end();
  if (is_ours && (*own == endpoint.host || endpoint.host == "localhost")) return *own;
  // Others may know the name by another address than this machine does, such as 127.0.1.1.
  return is_ours || is_told_to || endpoint.host == host_name() ? "::" : "";
}

void knock(const std::string& address, int port, const detail::Secret& secret, Probe& probe) {
  const auto channel = detail::connect_rpc(with_port(address, port), secret);
  // The coordinator turns away a call with no Join. Any other end means that it is not there.
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(10));
  const auto stream = launch::Rendezvous::NewStub(channel)->Attend(&context);
  stream->WritesDone();
  const grpc::Status status = stream->Finish();
  probe.address = address;
  if (status.error_code() == grpc::StatusCode::INVALID_ARGUMENT) {
    probe.channel = channel;
    return;
  }
  const std::string& message = status.error_message();
  const auto mentions = [&](const char* text) { return message.find(text) != std::string::npos; };
  probe.is_refused = mentions("Connection refused");
  probe.is_stranger = mentions("Ssl handshake failed") || mentions("Tls handshake failed") ||
                      status.error_code() == grpc::StatusCode::UNIMPLEMENTED;
  const std::size_t colon = message.rfind(": ");
  probe.problem = colon == std::string::npos ? message : message.substr(colon + 2);
}

}  // namespace

Probe look_at(const Endpoint& endpoint, std::optional<bool> coordinates,
              const detail::Secret& secret) {
  Probe probe{.problem = "the name has no address"};
  std::vector<std::string> addresses = resolve(endpoint.host);
  const std::string own = listening_address(endpoint, addresses, coordinates.value_or(false));
  if (!own.empty() && addresses.empty()) addresses.emplace_back(loopback_address);
  if (!own.empty() && coordinates.value_or(true)) {
    probe.reception = Reception::open(with_port(own, endpoint.port), secret);
    if (probe.reception) return probe;
    probe.port_is_taken = true;
    if (coordinates) return probe;
  }
  for (const std::string& address : addresses) {
    knock(address, endpoint.port, secret, probe);
    if (probe.channel || probe.is_stranger) break;
  }
  return probe;
}

}  // namespace lockstep::launcher
