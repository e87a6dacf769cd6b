#include <utility>

#include <lockstep/comm/watchdog/codec.h>
#include <lockstep/comm/watchdog/line.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {

CoordinatorLink::CoordinatorLink(EventLoop& loop, CoordinatorAddress post, const Secret& secret,
                                 const AwakeClock& clock)
    : post_(std::move(post)),
      clock_(clock),
      attempts_left_(post_.addresses.size()),
      heard_(clock.now()) {
  for (std::size_t attempt = 0; attempt < post_.addresses.size(); ++attempt) {
    attempts_.push_back(loop.call(post_.addresses[attempt], secret, watch_method));
    attempts_.back()->start({.on_open = [this, attempt] { choose(attempt); },
                             .on_message = [this](const std::string& text) { take_orders(text); },
                             .on_close = [this] { --attempts_left_; }});
  }
}

void CoordinatorLink::send(const std::string& report) {
  if (stream_) return stream_->send(report);
  first_report_ = report;
}

void CoordinatorLink::hang_up() {
  if (stream_) stream_->cancel();
}

void CoordinatorLink::choose(std::size_t attempt) {
  stream_ = attempts_[attempt];
  for (const auto& other : std::exchange(attempts_, {})) {
    if (other != stream_) other->cancel();
  }
  attempts_left_ = 1;
  if (!first_report_.empty()) stream_->send(first_report_);
}

void CoordinatorLink::take_orders(const std::string& text) {
  const std::optional<HeartbeatReply> orders = decode<HeartbeatReply>(text);
  if (!orders) return;
  heard_ = clock_.now();
  answered_ = orders->answers;
  is_dismissed_ = orders->dismissed;
  if (!orders->verdict.empty()) accept_verdict(orders->verdict);
}

}  // namespace lockstep::detail::watchdog
