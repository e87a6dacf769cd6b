#pragma once

#include <memory>
#include <string>

#include <lockstep/launcher/run/elastic/streams.h>

namespace lockstep::launcher {

/// What one look at the endpoint has found.
struct Probe {
  std::unique_ptr<Reception> reception;    ///< It was this machine's to take.
  std::shared_ptr<grpc::Channel> channel;  ///< A holder of the token is there.
  std::string address;
  std::string problem;         ///< If neither.
  bool is_refused = false;     ///< The machine is there, and nothing listens.
  bool is_stranger = false;    ///< Something is there, and has not proved that it has the token.
  bool port_is_taken = false;  ///< This machine would have listened there, and could not.
};

/// It may take some seconds. `coordinates` is as in Settings.
Probe look_at(const Endpoint&, std::optional<bool> coordinates, const detail::Secret&);

}  // namespace lockstep::launcher
