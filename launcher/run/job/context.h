#pragma once

#include <launch.pb.h>

#include <functional>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/launcher/run/job/settings.h>
#include <lockstep/launcher/run/system/console.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {

/// What the parts of one launcher share.
struct Context {
  const Settings& settings;
  const Scratch& scratch;
  EventLoop& loop;
  Console& console;
};

/// One end of the connection between an agent and the coordinator. Neither call waits for the peer.
template <class Message>
struct Connection {
  std::function<void(const Message&)> send;
  std::function<void()> hang_up = [] {};
};

/// Keeps track of whether the other end of a line is still there. A timeout of 0 is never.
class Pulse {
 public:
  Pulse(Seconds timeout, Seconds now) : timeout_(timeout), heard_(now), sent_(now) {}

  void heard(Seconds now) { heard_ = now; }
  bool has_stopped(Seconds now) const { return timeout_.count() > 0 && now - heard_ > timeout_; }
  /// Whether to send a heartbeat now.
  bool beat(Seconds now) {
    if (timeout_.count() == 0 || now - sent_ < timeout_ / 10) return false;
    sent_ = now;
    return true;
  }
  Seconds timeout() const { return timeout_; }

 private:
  Seconds timeout_;
  Seconds heard_;
  Seconds sent_;
};

}  // namespace lockstep::launcher
