#include <algorithm>
#include <utility>

#include <lockstep/comm/watchdog/uplink.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {

Uplink::Uplink(const control::EventLoop& loop, int peer, std::function<Streams()> call)
    : loop_(loop), peer_(peer), call_(std::move(call)), timer_(loop) {
  attempt();
}

void Uplink::attempt() {
  constexpr Seconds first_pause{0.25};
  constexpr Seconds longest_pause{10};
  next_attempt_ = loop_.now() + std::min(first_pause * ++attempts_, longest_pause);
  streams_ = call_();
  open_or_opening_ = streams_.size();
  for (std::size_t index = 0; index < streams_.size(); ++index) {
    streams_[index]->start({.on_open = [this, index] { keep_only(index); },
                            .on_message = [this](const std::string& text) { take_reply(text); },
                            .on_close = [this](const control::CallEnd&) { --open_or_opening_; }});
  }
}

bool Uplink::retry_if_due() {
  if (has_opened_ || open_or_opening_ > 0 || loop_.now() < next_attempt_) return false;
  attempt();
  return true;
}

bool Uplink::may_answer() const {
  constexpr int attempts_worth_waiting_for = 3;
  return has_opened_ ? open_or_opening_ > 0 : attempts_ <= attempts_worth_waiting_for;
}

void Uplink::send(const std::string& text) {
  for (const auto& stream : streams_) stream->send_latest(text);
}

void Uplink::hang_up() {
  for (const auto& stream : streams_) stream->cancel();
}

void Uplink::keep_only(std::size_t index) {
  const std::shared_ptr<control::Stream> chosen = streams_[index];
  std::erase(streams_, chosen);
  hang_up();
  streams_ = {chosen};
  open_or_opening_ = 1;
  has_opened_ = true;
  timer_.heard();
}

void Uplink::take_reply(const std::string& text) {
  const auto reply = control::decode<control::HeartbeatReply>(text);
  if (!reply) return;
  timer_.heard();
  reply_ = *reply;
  if (!reply_.verdict.text.empty()) accept_verdict(reply_.verdict);
}

}  // namespace lockstep::detail::watchdog
