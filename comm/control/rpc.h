// Streams of texts over gRPC, all served by the one thread that runs their loop.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/base/polling.h>
#include <lockstep/comm/control/secret.h>

namespace lockstep::detail::watchdog {

/// One call, in both directions. It lives for as long as it is open.
class Stream {
 public:
  struct Handlers {
    std::function<void()> on_open;  ///< The other end has proved that it holds the secret.
    std::function<void(const std::string&)> on_message;
    std::function<void()> on_close;  ///< Also if it never opened.
  };

  virtual ~Stream() = default;

  virtual void start(Handlers) = 0;
  /// Each text makes the earlier ones needless, so it replaces one that has not left yet.
  virtual void send(std::string) = 0;
  virtual bool is_sending() const = 0;
  /// No handler is called after it.
  virtual void cancel() = 0;
};

class EventLoop {
 public:
  using OnCall = std::function<void(const std::string& method, const std::shared_ptr<Stream>&)>;

  EventLoop();
  /// Also serves at "HOST:PORT". Throws if it cannot.
  EventLoop(const std::string& address, const Secret&, OnCall);
  ~EventLoop();

  int port() const;
  std::shared_ptr<Stream> call(const std::string& address, const Secret&, const char* method);

  /// Handles one event, if it comes in time.
  void run_once(Seconds limit);
  void run_until(Seconds limit, const std::function<bool()>& done);
  /// Ends a run_once(). It is all that another thread may call.
  void wake();

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::detail::watchdog
