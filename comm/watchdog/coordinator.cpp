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
      detector_(roster_, config.limits),
      streams_(config.size) {}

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
    const auto rank = std::make_shared<int>(-1);  // The first heartbeat says whose stream it is.
    const auto on_message = [this, weak, rank](const std::string& text) {
      if (!take_heartbeat(text, weak.lock(), *rank)) weak.lock()->cancel();
    };
    const auto on_close = [this, rank](const control::CallEnd&) {
      if (*rank < 0) return;
      roster_.hang_up(*rank, now());
      wants_own_heartbeat_ = true;
      if (next_check_ == never) return;
      next_check_ = std::min(next_check_, now() + FailureDetector::time_to_confirm_death);
    };
    stream->start({.on_message = on_message, .on_close = on_close});
  } else {
    stream->cancel();
  }
}

bool Coordinator::take_heartbeat(const std::string& text, const std::shared_ptr<Stream>& stream,
                                 int& rank) {
  std::optional<Heartbeat> heartbeat = control::decode<Heartbeat>(text);
  if (!heartbeat || heartbeat->job != config_.job || heartbeat->rank < 0 ||
      heartbeat->rank >= config_.size) {
    return false;
  }
  std::shared_ptr<Stream>& own_stream = streams_[heartbeat->rank];
  if (rank < 0 && !own_stream && heartbeat->rank != rank_) own_stream = stream;
  if (own_stream != stream) return false;

  rank = heartbeat->rank;
  if (!heartbeat->verdict.text.empty()) accept_verdict(heartbeat->verdict);
  record(*heartbeat);
  reply_to(rank);
  return true;
}

void Coordinator::record(const Heartbeat& heartbeat) {
  roster_.record(heartbeat, now());
  if (heartbeat.rank == rank_) wants_own_heartbeat_ = false;
  // An urgent heartbeat can lead to a verdict at once only if a rank misses a departed peer.
  const auto has_missed = [](const Roster::Entry& entry) {
    return entry.report.missed.process != 0;
  };
  if (heartbeat.urgent && next_check_ != never &&
      std::ranges::any_of(roster_.entries(), has_missed)) {
    detect();
  }
}

double Coordinator::tick() {
  if (now() >= next_check_) detect();
  const bool has_verdict = standing_verdict() != nullptr;
  const bool is_dismissed = roster_.report_of(rank_).stage >= Stage::parted;
  if (has_verdict != has_announced_verdict_ || is_dismissed != is_dismissed_) {
    has_announced_verdict_ = has_verdict;
    is_dismissed_ = is_dismissed;
    for (int rank = 0; rank < config_.size; ++rank) reply_to(rank);
  }
  return next_check_;
}

bool Coordinator::is_sending() const {
  return std::ranges::any_of(streams_,
                             [](const auto& stream) { return stream && stream->is_sending(); });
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

void Coordinator::reply_to(int rank) {
  if (!streams_[rank]) return;
  const control::HeartbeatReply reply{roster_.report_of(rank).number, verdict_to_send(),
                                      is_dismissed_};
  streams_[rank]->send_latest(encode(reply));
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
