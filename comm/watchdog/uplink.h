#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/control/rpc.h>

namespace lockstep::detail::watchdog {

/// A rank's stream to a relay, or a relay's to a coordinator. It tries all addresses at once, keeps
/// the first stream to open, and goes on trying until one has.
class Uplink {
 public:
  using Streams = std::vector<std::shared_ptr<control::Stream>>;

  /// `call` makes a stream for each address.
  Uplink(const control::EventLoop&, int peer, std::function<Streams()> call);
  Uplink(const Uplink&) = delete;
  Uplink& operator=(const Uplink&) = delete;

  void send(const std::string&);
  void hang_up();
  /// Returns whether it has begun another attempt, which has yet to be sent anything.
  bool retry_if_due();

  int peer() const { return peer_; }
  bool has_opened() const { return has_opened_; }
  /// Whether a reply may come soon, as it will not once the stream has closed or keeps failing.
  bool may_answer() const;
  double silence() const { return timer_.silence().count(); }
  const control::HeartbeatReply& latest_reply() const { return reply_; }

 private:
  void attempt();
  void keep_only(std::size_t index);
  void take_reply(const std::string& text);

  const control::EventLoop& loop_;
  int peer_;
  std::function<Streams()> call_;
  Streams streams_;
  std::size_t open_or_opening_ = 0;
  bool has_opened_ = false;
  int attempts_ = 0;
  Seconds next_attempt_{0};
  control::HeartbeatTimer timer_;
  control::HeartbeatReply reply_;
};

}  // namespace lockstep::detail::watchdog
