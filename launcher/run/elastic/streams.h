// The two ends of Rendezvous.Attend. Each reads on a thread, and posts what it reads to the loop.
#pragma once

#include <launch.grpc.pb.h>

#include <atomic>
#include <memory>
#include <thread>

#include <lockstep/comm/control/connection.h>
#include <lockstep/launcher/run/job/agent.h>
#include <lockstep/launcher/run/job/coordinator.h>

namespace lockstep::launcher {

/// The coordinator's server.
class Reception : launch::Rendezvous::Service {
 public:
  /// Null if the address cannot be bound.
  static std::unique_ptr<Reception> open(const std::string& address, const detail::Secret&);
  ~Reception() override { close(Seconds(0)); }

  /// Agents that have called before this wait for it.
  void admit_to(Coordinator&, EventLoop&);
  /// Cuts off the agents that have not hung up within `patience`.
  void close(Seconds patience);

 private:
  using Stream = grpc::ServerReaderWriter<launch::Order, launch::Report>;
  grpc::Status Attend(grpc::ServerContext*, Stream*) override;

  std::atomic<Coordinator*> coordinator_ = nullptr;
  EventLoop* loop_ = nullptr;
  std::atomic<MemberId> latest_id_ = own_agent;
  std::unique_ptr<grpc::Server> server_;
};

/// An agent's call to the coordinator.
class Call {
 public:
  Call(const std::shared_ptr<grpc::Channel>&, Agent&, EventLoop&);
  Call(const Call&) = delete;
  ~Call();

  /// It must not be used once this object has gone.
  Connection<launch::Report> line();

 private:
  grpc::ClientContext context_;
  std::unique_ptr<launch::Rendezvous::Stub> stub_;
  std::unique_ptr<grpc::ClientReaderWriter<launch::Report, launch::Order>> stream_;
  /// Cleared on hanging up, so that what this call has posted does not disturb the next one.
  std::shared_ptr<bool> is_current_ = std::make_shared<bool>(true);
  std::jthread reader_;
};

}  // namespace lockstep::launcher
