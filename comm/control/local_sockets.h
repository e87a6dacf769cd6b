// Streams of one-line messages between the processes of one machine, over Unix sockets in the
// abstract namespace. They cost a rank neither gRPC's threads nor a TLS handshake. Any process of
// the machine can connect, so a listener must make its callers prove who they are.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include <lockstep/base/file.h>
#include <lockstep/comm/control/rpc.h>

namespace lockstep::detail::control {

/// Use it and its streams on one thread, which runs their handlers from dispatch().
class LocalSockets {
 public:
  using OnCall = std::function<void(const std::shared_ptr<Stream>&)>;

  LocalSockets();
  LocalSockets(const LocalSockets&) = delete;
  LocalSockets& operator=(const LocalSockets&) = delete;

  void listen(const std::string& name, OnCall);
  void stop_listening();
  /// Throws if nothing listens there.
  std::shared_ptr<Stream> call(const std::string& name);

  /// It can be read whenever dispatch() has something to do.
  int descriptor() const { return poller_.number(); }
  void dispatch();

 private:
  class Connection;

  std::shared_ptr<Connection> adopt(Descriptor);

  Descriptor poller_;
  Descriptor listener_;
  OnCall on_call_;
  std::map<int, std::shared_ptr<Connection>> connections_;  ///< By descriptor.
};

}  // namespace lockstep::detail::control
