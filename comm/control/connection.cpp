#include <grpc/support/log.h>
#include <grpcpp/grpcpp.h>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/connection.h>
#include <lockstep/comm/control/identity.h>

namespace lockstep::detail {
namespace {

/// gRPC would log every refused stranger and every port in use. Its callers say what matters.
void quieten_grpc() {
#if !defined(GRPC_CPP_VERSION_MINOR) || GRPC_CPP_VERSION_MINOR < 65
  if (!environment_text("GRPC_VERBOSITY")) gpr_set_log_function([](gpr_log_func_args*) {});
#endif
}

}  // namespace

RpcServer serve_rpc(const std::string& address, const Secret& secret, grpc::Service& service) {
  return serve_rpc(address, secret,
                   [&](grpc::ServerBuilder& builder) { builder.RegisterService(&service); });
}

RpcServer serve_rpc(const std::string& address, const Secret& secret,
                    const std::function<void(grpc::ServerBuilder&)>& add_services) {
  quieten_grpc();
  const TlsIdentity identity(secret);
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = identity.authority;
  tls.pem_key_cert_pairs.push_back({identity.key, identity.certificate});

  RpcServer result;
  grpc::ServerBuilder builder;
  // Otherwise two servers would silently share a port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  builder.AddListeningPort(address, grpc::SslServerCredentials(tls), &result.port);
  add_services(builder);
  result.server = builder.BuildAndStart();
  return result;
}

std::shared_ptr<grpc::Channel> connect_rpc(const std::string& address, const Secret& secret) {
  quieten_grpc();
  const TlsIdentity identity(secret);
  grpc::ChannelArguments arguments;
  arguments.SetSslTargetNameOverride(TlsIdentity::name);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Messages are small, so measuring the bandwidth would only double the wake-ups.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Despite its name, this is how long one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  const auto tls = grpc::SslCredentials({identity.authority, identity.key, identity.certificate});
  return grpc::CreateCustomChannel(address, tls, arguments);
}

}  // namespace lockstep::detail
