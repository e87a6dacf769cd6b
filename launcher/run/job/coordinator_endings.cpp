// How a world ends, and what follows it.

#include <algorithm>
#include <csignal>

#include <lockstep/launcher/run/job/coordinator.h>

namespace lockstep::launcher {
namespace {

/// Machines tend to arrive together, and one restart should do for all of them.
constexpr Seconds pause_before_growing{1};

int code_after_stop(const Outcome& outcome, int signal) {
  return outcome.kind == Outcome::Kind::interrupted ? exit_code::after_signal(signal)
                                                    : outcome.code;
}

std::string summary_of(const Outcome& outcome) {
  switch (outcome.kind) {
    case Outcome::Kind::saved:
      return "the job has stopped on request";
    case Outcome::Kind::interrupted:
      return "the ranks were stopped without saving, since not all were handling SIGUSR1";
    case Outcome::Kind::failed:
      return "the job failed. First cause: " + outcome.cause;
    default:
      return "";
  }
}

}  // namespace

void Coordinator::supervise() {
  const Settings& settings = context_.settings;
  ExitAnalysis& exits = world_->exits;
  if (world_->stop_deadline && now() > *world_->stop_deadline) {
    exits.add_machine_error(
        exit_code::failure,
        fmt::format("the ranks had not stopped {} s after they were asked to; allow "
                    "more with --stop-timeout",
                    settings.stop_timeout.count()),
        now());
  }
  if (exits.is_complete(now())) return close();
  if (const auto remark = exits.remark(now())) membership_.announce(*remark);

  const int wanted = std::min(membership_.size(), settings.max_machines);
  const bool has_settled =
      wanted == settings.max_machines || now() - latest_arrival_ > pause_before_growing;
  if (wanted > std::ssize(world_->machines) && has_settled && !exits.has_begun() &&
      !world_->stop_deadline) {
    membership_.announce(fmt::format("saving, to grow to {} machines", wanted));
    stop(SIGTERM);
  }
}

void Coordinator::stop(int signal) {
  if (world_->stop_deadline || world_->close_deadline) return;
  const Seconds timeout = context_.settings.stop_timeout;
  world_->stop_deadline = timeout.count() > 0 ? now() + timeout : Seconds::max();
  launch::Order order;
  order.set_stop(signal);
  send_to_world(order);
}

void Coordinator::close() {
  if (world_->close_deadline) return;
  // Even where heartbeats never time out, one silent machine must not hold up all the others.
  world_->close_deadline =
      now() + std::max(context_.settings.heartbeat_timeout, default_heartbeat_timeout);
  world_->unclosed = {world_->machines.begin(), world_->machines.end()};
  launch::Order order;
  order.mutable_close();
  send_to_world(order);
}

void Coordinator::await_closing() {
  if (now() > *world_->close_deadline) {
    for (const MemberId id : std::set(world_->unclosed)) {
      if (id != own_agent) lose(id, "it has not confirmed that its ranks have ended");
    }
  }
  if (world_->unclosed.empty()) judge(*std::exchange(world_, std::nullopt));
}

void Coordinator::judge(const World& world) {
  using Kind = Outcome::Kind;
  Outcome outcome = world.exits.conclude();
  const bool was_cut_short =
      world.lost_a_machine && (!world.exits.has_heard_all() || outcome.kind == Kind::failed);
  if (was_cut_short) outcome = {Kind::failed, exit_code::failure, "a machine was lost"};
  if (outcome.kind == Kind::finished) return finish(0, "");
  latest_outcome_ = outcome;
  if (stop_signal_ != 0) return finish_on_request();

  const int allowed = context_.settings.max_restarts;
  if (outcome.kind == Kind::failed && !was_cut_short) {
    if (failures_ == allowed) return finish(outcome.code, summary_of(outcome));
    membership_.announce(
        fmt::format("{}\nrestart {} of {}", summary_of(outcome), ++failures_, allowed));
  } else if (outcome.kind == Kind::saved && !world.stop_deadline) {
    return finish(outcome.code, summary_of(outcome));  // The request came from elsewhere.
  } else if (outcome.kind == Kind::interrupted) {
    membership_.announce(summary_of(outcome));
  }
  for (const MemberId id : membership_.in_order()) {
    if (const int signal = membership_.find(id)->leave_signal; signal != 0) {
      membership_.dismiss(id, code_after_stop(outcome, signal), "this machine has left the job");
    }
  }
}

void Coordinator::finish_on_request() {
  finish(code_after_stop(latest_outcome_, stop_signal_),
         worlds_ == 0 ? "the job was stopped before it began" : summary_of(latest_outcome_));
}

void Coordinator::finish(int code, const std::string& text) {
  for (const MemberId id : membership_.in_order()) membership_.dismiss(id, code, text);
}

}  // namespace lockstep::launcher
