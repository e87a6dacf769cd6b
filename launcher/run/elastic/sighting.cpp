#include <algorithm>

#include <lockstep/launcher/run/elastic/sighting.h>
#include <lockstep/launcher/run/system/addresses.h>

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

void knock(const std::string& address, int port, const detail::Secret& secret, Sighting& sighting) {
  const auto channel = detail::connect_rpc(with_port(address, port), secret);
  // The coordinator turns away a call with no Join. Any other end means that it is not there.
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(10));
  const auto stream = launch::Rendezvous::NewStub(channel)->Attend(&context);
  stream->WritesDone();
  const grpc::Status status = stream->Finish();
  sighting.address = address;
  if (status.error_code() == grpc::StatusCode::INVALID_ARGUMENT) {
    sighting.channel = channel;
    return;
  }
  const std::string& message = status.error_message();
  const auto mentions = [&](const char* text) { return message.find(text) != std::string::npos; };
  sighting.is_refused = mentions("Connection refused");
  sighting.is_stranger = mentions("Ssl handshake failed") || mentions("Tls handshake failed") ||
                         status.error_code() == grpc::StatusCode::UNIMPLEMENTED;
  const std::size_t colon = message.rfind(": ");
  sighting.problem = colon == std::string::npos ? message : message.substr(colon + 2);
}

}  // namespace

Sighting look_at(const Endpoint& endpoint, std::optional<bool> coordinates,
                 const detail::Secret& secret) {
  Sighting sighting{.problem = "the name has no address"};
  std::vector<std::string> addresses = resolve(endpoint.host);
  const std::string own = listening_address(endpoint, addresses, coordinates.value_or(false));
  if (!own.empty() && addresses.empty()) addresses.emplace_back(loopback_address);
  if (!own.empty() && coordinates.value_or(true)) {
    sighting.reception = Reception::open(with_port(own, endpoint.port), secret);
    if (sighting.reception) return sighting;
    sighting.port_is_taken = true;
    if (coordinates) return sighting;
  }
  for (const std::string& address : addresses) {
    knock(address, endpoint.port, secret, sighting);
    if (sighting.channel || sighting.is_stranger) break;
  }
  return sighting;
}

}  // namespace lockstep::launcher
