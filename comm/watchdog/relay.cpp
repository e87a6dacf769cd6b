#include <algorithm>
#include <utility>

#include <lockstep/comm/watchdog/coordinator.h>
#include <lockstep/comm/watchdog/relay.h>

namespace lockstep::detail::watchdog {

void Relay::take_call(const std::shared_ptr<control::Stream>& stream) {
  struct Caller {
    bool has_key = false;
    std::optional<int> rank;  ///< The first heartbeat on the connection names the rank.
  };
  const auto caller = std::make_shared<Caller>();
  const auto on_message = [this, caller, weak = std::weak_ptr(stream)](const std::string& text) {
    const bool is_valid = std::exchange(caller->has_key, true)
                              ? take_heartbeat(text, weak.lock(), caller->rank)
                              : text == config_.local_key.hex();
    if (!is_valid) weak.lock()->cancel();
  };
  const auto on_close = [this, caller](const control::CallEnd& /*end*/) {
    if (!caller->rank) return;
    Entry& entry = entries_.at(*caller->rank);
    entry.has_hung_up = true;
    note_news(entry, /*is_urgent=*/true);
  };
  stream->start({.on_message = on_message, .on_close = on_close});
}

bool Relay::take_heartbeat(const std::string& text, const std::shared_ptr<control::Stream>& stream,
                           std::optional<int>& rank) {
  std::optional<Heartbeat> heartbeat = control::decode<Heartbeat>(text);
  if (!heartbeat || heartbeat->rank != rank.value_or(heartbeat->rank)) return false;
  Entry& entry = entries_[heartbeat->rank];
  if (!std::exchange(rank, heartbeat->rank)) {
    entry.stream = stream;
    ++callers_;
  }
  if (!heartbeat->verdict.text.empty()) accept_verdict(heartbeat->verdict);
  // While a coordinator is slow to answer, the rank must still hear that this relay is alive.
  if (entry.answered != entry.latest.number) reply(entry);
  record(std::move(*heartbeat));
  return true;
}

void Relay::record(Heartbeat heartbeat) {
  Entry& entry = entries_[heartbeat.rank];
  const bool is_urgent = heartbeat.urgent || heartbeat.rank == rank_ || heartbeat.number == 1 ||
                         heartbeat.verdict.text != entry.latest.verdict.text;
  entry.latest = std::move(heartbeat);
  note_news(entry, is_urgent);
}

void Relay::note_news(Entry& entry, bool is_urgent) {
  entry.batch = batches_ + 1;
  const double delay = is_urgent ? 0 : config_.limits.heartbeat_period() / 4;
  next_batch_ = std::min(next_batch_, clock_.now().count() + delay);
}

std::uint64_t Relay::close_batch() {
  next_batch_ = never;
  return ++batches_;
}

control::HeartbeatBatch Relay::news_since(std::uint64_t batch) const {
  control::HeartbeatBatch news{config_.job, rank_, batches_};
  for (const auto& [rank, entry] : entries_) {
    if (entry.batch <= batch) continue;
    news.heartbeats.push_back(entry.latest);
    if (entry.has_hung_up) news.hung_up.push_back(rank);
  }
  return news;
}

void Relay::pass_on_answers(std::uint64_t batch, bool is_dismissed) {
  const bool has_verdict = standing_verdict() != nullptr;
  const bool concerns_all = has_verdict != has_told_verdict_ || is_dismissed != is_dismissed_;
  if (std::exchange(answered_batch_, batch) == batch && !concerns_all) return;
  has_told_verdict_ = has_verdict;
  is_dismissed_ = is_dismissed;
  for (auto& [rank, entry] : entries_) {
    const bool is_answer = entry.batch <= batch && entry.answered != entry.latest.number;
    if (is_answer) entry.answered = entry.latest.number;
    if (is_answer || concerns_all) reply(entry);
  }
}

std::uint64_t Relay::answered(int rank) const {
  const auto entry = entries_.find(rank);
  return entry != entries_.end() ? entry->second.answered : 0;
}

void Relay::reply(const Entry& entry) const {
  if (!entry.stream) return;
  entry.stream->send_latest(
      encode(control::HeartbeatReply{entry.answered, verdict_to_send(), is_dismissed_}));
}

void Relay::hang_up() const {
  for (const auto& [rank, entry] : entries_) {
    if (entry.stream) entry.stream->cancel();
  }
}

}  // namespace lockstep::detail::watchdog
