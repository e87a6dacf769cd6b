// Streams of messages over gRPC, between the holders of one secret. Both ends prove it by mutual
// TLS, so a stranger never reaches a handler, and a recording can be neither read nor replayed.
// Messages are plain bytes here, which keeps Protobuf out of the library.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/comm/control/secret.h>

namespace lockstep::detail::control {

/// Why a call that this process made has ended.
struct CallEnd {
  bool was_refused = false;  ///< The machine is there, and nothing listens on the port.
  bool is_stranger = false;  ///< Something listens, and has not proved that it holds the secret.
  std::string reason;
};

/// One bidirectional streaming call. It keeps itself alive while it is open. No method blocks.
class Stream {
 public:
  struct Handlers {
    std::function<void()> on_open;  ///< The other end has proved that it holds the secret.
    std::function<void(const std::string&)> on_message;
    std::function<void(const CallEnd&)> on_close;  ///< Also called if the stream never opened.
  };

  virtual ~Stream() = default;

  virtual void start(Handlers) = 0;
  /// Messages arrive in order. Those sent before the stream opens wait for that.
  virtual void send(std::string) = 0;
  /// Sends a message that supersedes the earlier ones, and drops those that have not left yet.
  virtual void send_latest(std::string) = 0;
  virtual bool is_sending() const = 0;
  /// No handler is called afterwards.
  virtual void cancel() = 0;
};

/// Makes calls, and may serve them. A thread of its own polls gRPC and posts each completion to the
/// loop, so all handlers run on the loop's thread. Use this object and its streams only there.
class Rpc {
 public:
  using OnCall = std::function<void(const std::string& method, const std::shared_ptr<Stream>&)>;

  Rpc(EventLoop&, const Secret&);
  /// Also serves at "HOST:PORT", where port 0 is any free one.
  Rpc(EventLoop&, const Secret&, const std::string& address, OnCall);
  Rpc(const Rpc&) = delete;
  Rpc& operator=(const Rpc&) = delete;
  /// Cancels all calls. A handler must not destroy its own Rpc.
  ~Rpc();

  /// The port that it serves at. 0 if it has none, as when the address could not be bound.
  int port() const;
  /// Tries once to connect, for up to 5 s, and never through a proxy.
  std::shared_ptr<Stream> call(const std::string& address, const char* method);
  bool has_open_calls() const;
  /// Ends the polling thread and leaves gRPC as it is, which is all that is safe during exit().
  void stop_polling();

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace lockstep::detail::control
