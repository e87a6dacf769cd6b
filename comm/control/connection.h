// gRPC between the holders of one secret. Both ends prove it with TLS, so a stranger never reaches
// a handler, and nothing that is recorded can be read or played again.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/server.h>

#include <functional>
#include <memory>
#include <string>

#include <lockstep/comm/control/secret.h>

namespace lockstep::detail {

struct RpcServer {
  std::unique_ptr<grpc::Server> server;  ///< Null if the address could not be bound.
  int port = 0;
};

/// Serves at "HOST:PORT", where port 0 is any free one. The service must outlive the server.
RpcServer serve_rpc(const std::string& address, const Secret&, grpc::Service&);
RpcServer serve_rpc(const std::string& address, const Secret&,
                    const std::function<void(grpc::ServerBuilder&)>& add_services);

/// It connects on the first call, never through a proxy, and tries again at least every second.
std::shared_ptr<grpc::Channel> connect_rpc(const std::string& address, const Secret&);

}  // namespace lockstep::detail
