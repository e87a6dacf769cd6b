#include <fmt/core.h>

#include <algorithm>

#include <lockstep/comm/watchdog/codec.h>
#include <lockstep/comm/watchdog/coordinator.h>
#include <lockstep/comm/watchdog/status.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {

Coordinator::Coordinator(const JobConfig& terms, int rank, const AwakeClock& clock)
    : config_(terms),
      rank_(rank),
      clock_(clock),
      roster_(terms.size, terms.limits.heartbeat_period()),
      detector_(roster_, terms.limits),
      streams_(terms.size) {}

void Coordinator::take_call(const std::string& method, const std::shared_ptr<Stream>& stream) {
  const std::weak_ptr<Stream> weak = stream;
  if (method == status_method) {
    stream->start({.on_message = [this, weak](const std::string& /*question*/) {
      JobStatus status = status_of(roster_, clock_.now());
      status.job = config_.job;
      weak.lock()->send(encode(status));
    }});
  } else if (method == watch_method) {
    const auto rank = std::make_shared<int>(-1);  // Until its first report.
    const auto on_message = [this, weak, rank](const std::string& text) {
      if (!take_heartbeat(text, weak.lock(), *rank)) weak.lock()->cancel();
    };
    const auto on_close = [this, rank] {
      if (*rank < 0) return;
      roster_.hang_up(*rank, clock_.now());
      wants_own_report_ = true;
      if (next_judgement_ == never) return;
      next_judgement_ =
          std::min(next_judgement_, clock_.now() + FailureDetector::time_to_confirm_death);
    };
    stream->start({.on_message = on_message, .on_close = on_close});
  } else {
    stream->cancel();
  }
}

bool Coordinator::take_heartbeat(const std::string& text, const std::shared_ptr<Stream>& stream,
                                 int& rank) {
  std::optional<Heartbeat> report = decode<Heartbeat>(text);
  if (!report || report->job != config_.job || report->rank < 0 || report->rank >= config_.size) {
    return false;
  }
  std::shared_ptr<Stream>& own_stream = streams_[report->rank];
  if (rank < 0 && !own_stream && report->rank != rank_) own_stream = stream;
  if (own_stream != stream) return false;

  rank = report->rank;
  if (!report->verdict.empty()) accept_verdict(report->verdict);
  record(*report);
  send_orders(rank);
  return true;
}

void Coordinator::record(const Heartbeat& report) {
  roster_.record(report, clock_.now());
  if (report.rank == rank_) wants_own_report_ = false;
  // Only a rank that was missed, or has missed another, can change the finding at once.
  const auto has_missed = [](const Roster::Entry& entry) {
    return entry.report.missed.process != 0;
  };
  if (report.urgent && next_judgement_ != never &&
      std::ranges::any_of(roster_.entries(), has_missed)) {
    judge();
  }
}

void Coordinator::begin_judging() { next_judgement_ = clock_.now(); }

double Coordinator::attend() {
  if (clock_.now() >= next_judgement_) judge();
  const HeartbeatReply news{.verdict = standing_verdict().value_or(""),
                            .dismissed = roster_.report_of(rank_).stage >= Stage::parted};
  if (news.verdict != announced_.verdict || news.dismissed != announced_.dismissed) {
    announced_ = news;
    for (int rank = 0; rank < config_.size; ++rank) send_orders(rank);
  }
  return next_judgement_;
}

bool Coordinator::is_sending() const {
  return std::ranges::any_of(streams_,
                             [](const auto& stream) { return stream && stream->is_sending(); });
}

void Coordinator::judge() {
  next_judgement_ = clock_.now() + config_.limits.heartbeat_period() / 2;
  if (standing_verdict()) return;
  const Finding finding = detector_.examine(clock_.now());
  if (rank_ != 0 && !roster_.is_silent(0, clock_.now())) return;
  for (const std::string& warning : finding.warnings) warn(warning);
  if (!finding.verdict) return;
  const auto has_hung_up = [](const Roster::Entry& entry) { return entry.hung_up.has_value(); };
  if (std::ranges::none_of(roster_.entries(), has_hung_up))
    return pronounce_verdict(*finding.verdict);
  pronounce_unless_given_up(*finding.verdict, rank_, config_.limits, clock_);
}

void Coordinator::send_orders(int rank) {
  if (!streams_[rank]) return;
  streams_[rank]->send(encode(HeartbeatReply{
      roster_.report_of(rank).number, standing_verdict().value_or(""), announced_.dismissed}));
}

void pronounce_unless_given_up(const Failure& verdict, int rank, const Limits& limits,
                               const AwakeClock& clock) {
  const double pause = clock.recent_pause();
  if (pause < std::min(limits.wait, limits.silence)) return pronounce_verdict(verdict);
  const std::string echo =
      fmt::format("rank {} was stopped for {:.0f} s, and the job has ended meanwhile", rank, pause);
  warn(echo);
  accept_verdict(echo);
}

}  // namespace lockstep::detail::watchdog
