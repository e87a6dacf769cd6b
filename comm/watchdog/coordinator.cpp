#include <fmt/core.h>

#include <algorithm>
#include <cerrno>

#include <lockstep/comm/watchdog/coordinator.h>

namespace lockstep::detail::watchdog {

using control::Stream;

Coordinator::Coordinator(const JobConfig& config, int rank, const control::AwakeClock& clock)
    : config_(config),
      rank_(rank),
      clock_(clock),
      roster_(config.size, config.limits.heartbeat_period()),
      detector_(roster_, config.limits) {}

void Coordinator::take_call(const std::string& method, const std::shared_ptr<Stream>& stream) {
  const std::weak_ptr<Stream> weak = stream;
  if (method == control::status_method) {
    stream->start({.on_message = [this, weak](const std::string& /*question*/) {
      control::JobStatus status = roster_.status(now());
      status.job = config_.job;
      status.program = program_invocation_short_name;
      status.verdict = verdict_to_send().text;
      weak.lock()->send_latest(encode(status));
    }});
  } else if (method == control::watch_method) {
    const auto relay = std::make_shared<int>(-1);  // The first batch says whose stream it is.
    const auto on_message = [this, weak, relay](const std::string& text) {
      if (!take_batch(text, weak.lock(), *relay)) weak.lock()->cancel();
    };
    const auto on_close = [this, relay](const control::CallEnd&) {
      if (*relay >= 0) lose_relay(*relay);
    };
    stream->start({.on_message = on_message, .on_close = on_close});
  } else {
    stream->cancel();
  }
}

bool Coordinator::take_batch(const std::string& text, const std::shared_ptr<Stream>& stream,
                             int& relay) {
  const auto batch = control::decode<control::HeartbeatBatch>(text);
  const auto is_rank = [this](int rank) { return rank >= 0 && rank < config_.size; };
  if (!batch || batch->job != config_.job || !is_rank(batch->relay) || batch->relay == rank_ ||
      !std::ranges::all_of(batch->heartbeats, is_rank, &Heartbeat::rank) ||
      !std::ranges::all_of(batch->hung_up, is_rank)) {
    return false;
  }
  RelayState& state = relays_[batch->relay];
  if (relay < 0 && !state.stream) state.stream = stream;
  if (state.stream != stream) return false;

  relay = batch->relay;
  record(*batch);
  reply_to(state);
  return true;
}

void Coordinator::record(const control::HeartbeatBatch& batch) {
  RelayState& relay = relays_[batch.relay];
  relay.latest_batch = batch.number;
  bool is_urgent = false;
  for (const Heartbeat& heartbeat : batch.heartbeats) {
    relay.ranks.insert(heartbeat.rank);
    is_urgent = is_urgent || heartbeat.urgent;
    // The machine's other relay may have brought it already.
    if (heartbeat.number <= roster_.report_of(heartbeat.rank).number) continue;
    if (!heartbeat.verdict.text.empty()) accept_verdict(heartbeat.verdict);
    roster_.record(heartbeat, now());
    if (heartbeat.rank == rank_) wants_own_heartbeat_ = false;
  }
  for (const int rank : batch.hung_up) note_hang_up(rank);
  // An urgent heartbeat can lead to a verdict at once only if a rank misses a departed peer.
  const auto has_missed = [](const Roster::Entry& entry) {
    return entry.report.missed.process != 0;
  };
  if (is_urgent && next_check_ != never && std::ranges::any_of(roster_.entries(), has_missed)) {
    detect();
  }
}

void Coordinator::note_hang_up(int rank) {
  if (roster_.entries()[rank].hung_up) return;
  roster_.hang_up(rank, now());
  wants_own_heartbeat_ = true;
  if (next_check_ == never) return;
  next_check_ = std::min(next_check_, now() + FailureDetector::time_to_confirm_death);
}

void Coordinator::lose_relay(int relay) {
  note_hang_up(relay);
  relays_.at(relay).has_hung_up = true;
  for (const int rank : relays_.at(relay).ranks) {
    const auto still_relays_it = [rank](const auto& other) {
      return !other.second.has_hung_up && other.second.ranks.contains(rank);
    };
    if (std::ranges::none_of(relays_, still_relays_it)) roster_.lose_sight_of(rank, now());
  }
}

double Coordinator::tick() {
  if (now() >= next_check_) detect();
  const bool has_verdict = standing_verdict() != nullptr;
  const bool is_dismissed = roster_.report_of(rank_).stage >= Stage::parted;
  if (has_verdict != has_announced_verdict_ || is_dismissed != is_dismissed_) {
    has_announced_verdict_ = has_verdict;
    is_dismissed_ = is_dismissed;
    for (const auto& [rank, relay] : relays_) reply_to(relay);
  }
  return next_check_;
}

bool Coordinator::is_sending() const {
  return std::ranges::any_of(relays_, [](const auto& entry) {
    return entry.second.stream && entry.second.stream->is_sending();
  });
}

void Coordinator::detect() {
  next_check_ = now() + config_.limits.heartbeat_period() / 2;
  if (standing_verdict()) return;
  const Finding finding = detector_.examine(now());
  if (rank_ != 0 && !roster_.is_silent(0, now())) return;
  for (const std::string& warning : finding.warnings) warn(warning);
  if (!finding.verdict) return;
  const auto has_hung_up = [](const Roster::Entry& entry) { return entry.hung_up.has_value(); };
  if (std::ranges::none_of(roster_.entries(), has_hung_up))
    return pronounce_verdict(*finding.verdict);
  pronounce_unless_given_up(*finding.verdict, rank_, config_.limits, clock_);
}

void Coordinator::reply_to(const RelayState& relay) const {
  if (!relay.stream) return;
  relay.stream->send_latest(
      encode(control::HeartbeatReply{relay.latest_batch, verdict_to_send(), is_dismissed_}));
}

Failure verdict_to_send() {
  const Failure* verdict = standing_verdict();
  return verdict != nullptr ? *verdict : Failure();
}

void pronounce_unless_given_up(const Failure& verdict, int rank, const Limits& limits,
                               const control::AwakeClock& clock) {
  const double pause = clock.recent_pause().count();
  if (pause < std::min(limits.wait, limits.silence)) return pronounce_verdict(verdict);
  const std::string echo =
      fmt::format("rank {} was stopped for {:.0f} s, and the job has ended meanwhile", rank, pause);
  warn(echo);
  accept_verdict({rank, Failure::Kind::frozen, echo});
}

}  // namespace lockstep::detail::watchdog
