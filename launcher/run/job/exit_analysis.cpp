#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include <lockstep/launcher/run/job/exit_analysis.h>
#include <lockstep/launcher/run/system/processes.h>

namespace lockstep::launcher {
namespace {

/// How long the other ranks get, after one has failed, to report their own errors.
constexpr Seconds time_to_report{1.5};
/// How long they get, after one has stopped on request or finished, to do the same.
constexpr Seconds time_to_follow{10};
/// A machine that goes down may lose its ranks a moment before its agent.
constexpr Seconds time_for_a_machine_to_die{0.5};

bool is_failure(const launch::RankEnded& ending) {
  return ending.request() != launch::RankEnded::TO_END && ending.code() != 0 &&
         ending.code() != exit_code::saved;
}

}  // namespace

void ExitAnalysis::add(const launch::RankEnded& report, const std::string& machine, Seconds now) {
  endings_.push_back({report, machine});
  if (is_failure(report)) {
    if (!first_event_ && spans_machines_) earliest_end_ = now + time_for_a_machine_to_die;
    if (!first_event_) {
      first_event_ = failure_of(endings_.back());
      first_failed_rank_ = report.rank();
    }
    wait_at_most(time_to_report, now);
  } else if (report.code() == exit_code::saved) {
    wait_at_most(time_to_follow, now);
  } else if (report.request() == launch::RankEnded::TO_END) {
    if (!first_event_) first_event_ = {Outcome::Kind::interrupted};
    wait_at_most(2 * time_to_report, now);
  } else if (endings_.size() == 1) {
    remark_time_ = now + time_to_follow;
  }
}

void ExitAnalysis::add_machine_error(int code, const std::string& text, Seconds now) {
  if (!first_event_) {
    const std::string before =
        endings_.empty() ? "" : describe(endings_.front()) + " before the others were done; then ";
    first_event_ = {Outcome::Kind::failed, code, before + text};
  }
  wait_at_most(time_for_a_machine_to_die, now);
}

void ExitAnalysis::add_failure(const Failure& failure) {
  if (failure.kind == Failure::Kind::uncaught || failure.kind == Failure::Kind::uncaught_echo) {
    uncaught_.try_emplace(failure.rank, failure);
  } else if (!verdict_) {
    verdict_ = failure;
  }
}

void ExitAnalysis::wait_at_most(Seconds more, Seconds now) {
  deadline_ = std::min(deadline_, now + more);
}

bool ExitAnalysis::is_complete(Seconds now) const {
  return (has_heard_all() && now >= earliest_end_) || now > deadline_;
}

std::optional<std::string> ExitAnalysis::remark(Seconds now) {
  if (now < remark_time_) return std::nullopt;
  remark_time_ = Seconds::max();
  return fmt::format("{} {} s ago; still waiting for {} of the {} ranks",
                     describe(endings_.front()), time_to_follow.count(),
                     ranks_ - std::ssize(endings_), ranks_);
}

Outcome ExitAnalysis::conclude() const {
  const auto any = [&](const auto& holds) {
    return std::ranges::any_of(endings_, holds, &Ending::report);
  };
  if (!first_event_) {
    if (any([](const auto& report) { return report.code() == exit_code::saved; })) {
      return {Outcome::Kind::saved, exit_code::saved};
    }
    const bool was_asked = any([](const auto& report) { return report.request() != 0; });
    return {was_asked ? Outcome::Kind::saved : Outcome::Kind::finished};
  }
  if (first_event_->kind == Outcome::Kind::interrupted) return *first_event_;

  Outcome outcome = find_first_cause();
  const auto is_verdict = [&](Failure::Kind kind) { return verdict_ && verdict_->kind == kind; };
  if (is_verdict(Failure::Kind::frozen)) outcome.was_killed = true;
  // A rank that was given up for dead, but then ended as its peers did, had only been cut off.
  const Ending* culprit = failed_ending_of(outcome.rank);
  const bool has_echoed = culprit == nullptr || (culprit->report.code() == exit_code::failure &&
                                                 !uncaught_.contains(outcome.rank));
  const bool has_lost_a_daemon = !verdict_ && first_failed_rank_ == Failure::no_rank;
  outcome.may_be_network =
      spans_machines_ && (has_lost_a_daemon || (is_verdict(Failure::Kind::died) && has_echoed));
  return outcome;
}

Outcome ExitAnalysis::find_first_cause() const {
  // The order of deaths decides only where no rank knows more than that.
  if (!verdict_ || verdict_->kind == Failure::Kind::died) {
    const Ending* cause = cause_of_echo(verdict_ ? verdict_->rank : first_failed_rank_);
    if (cause != nullptr) return failure_of(*cause);
  }
  if (!verdict_) return *first_event_;
  const Ending* culprit = failed_ending_of(verdict_->rank);
  // Where the rank at fault has not failed by itself, whichever one has is only an echo.
  if (culprit == nullptr)
    return {Outcome::Kind::failed, first_event_->code, verdict_->text, verdict_->rank};
  Outcome outcome = failure_of(*culprit);
  outcome.cause = fmt::format("{}\n{}", verdict_->text, outcome.cause);
  return outcome;
}

const ExitAnalysis::Ending* ExitAnalysis::failed_ending_of(int rank) const {
  const auto found = std::ranges::find_if(endings_, [&](const Ending& ending) {
    return ending.report.rank() == rank && is_failure(ending.report);
  });
  return found != endings_.end() ? &*found : nullptr;
}

const ExitAnalysis::Ending* ExitAnalysis::cause_of_echo(int rank) const {
  const auto own = uncaught_.find(rank);
  if (own == uncaught_.end() || own->second.kind != Failure::Kind::uncaught_echo) return nullptr;
  for (const auto& [other, exception] : uncaught_) {
    if (exception.kind == Failure::Kind::uncaught) return failed_ending_of(other);
  }
  return nullptr;
}

std::string ExitAnalysis::describe(const Ending& ending) {
  const launch::RankEnded& report = ending.report;
  return fmt::format("rank {} (process {} on {}) {}", report.rank(), report.process(),
                     ending.machine,
                     report.signal() != 0 ? "was killed by " + signal_name(report.signal())
                                          : fmt::format("exited with code {}", report.code()));
}

Outcome ExitAnalysis::failure_of(const Ending& ending) const {
  const launch::RankEnded& report = ending.report;
  std::string cause = describe(ending);
  if (report.signal() == SIGKILL) cause += ", perhaps for lack of memory";
  const bool chose_to_end = report.signal() == 0 || report.signal() == SIGABRT;
  if (const auto exception = uncaught_.find(report.rank()); exception != uncaught_.end()) {
    cause += " after an uncaught exception: " + exception->second.text;
  } else if (chose_to_end && !report.last_error().empty()) {
    cause += ": " + report.last_error();
  }
  return {Outcome::Kind::failed, report.code(), cause, report.rank(), !chose_to_end};
}

}  // namespace lockstep::launcher
