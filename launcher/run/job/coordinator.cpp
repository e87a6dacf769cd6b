#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include <lockstep/comm/control/failure.h>
#include <lockstep/comm/control/network.h>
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

void Coordinator::join(MemberId id, Connection<launch::Order> connection,
                       const launch::Join& join) {
  if (!membership_.admit(id, std::move(connection), join) || id == own_agent) return;
  latest_arrival_ = now();
  const int most = context_.settings.max_machines;
  membership_.announce(fmt::format(
      "{} has joined{}", membership_.find(id)->name,
      membership_.size() > most ? fmt::format(" as a spare, since {} machines are the most", most)
                                : ""));
}

void Coordinator::receive(MemberId id, const launch::Report& report) {
  Member* member = membership_.find(id);
  if (member == nullptr) return;
  member->heartbeat.heard();
  if (report.has_leave()) return leave(id, report.leave());
  if (!is_in_world(id)) return;

  ExitAnalysis& exits = world_->exits;
  if (report.has_failure()) {
    const launch::Failure& failure = report.failure();
    exits.add_failure(
        {failure.rank(), static_cast<JobFailure::Kind>(failure.kind()), failure.text()});
  }
  // The library's own verdict has already come as a value, so this counts only for a script's.
  if (report.has_verdict()) exits.add_failure(control::parse_script_verdict(report.verdict()));
  if (report.has_closed()) world_->unclosed.erase(id);
  if (world_->close_deadline) return;  // What ends now has been killed.
  if (report.has_rank_ended()) exits.add(report.rank_ended(), member->name, now());
  if (report.has_machine_error()) {
    const std::string text = fmt::format("on {}, {}", member->name, report.machine_error().text());
    exits.add_machine_error(report.machine_error().code(), text, now());
  }
  if (report.has_daemon() && id == own_agent) {
    launch::Order order;
    *order.mutable_daemon() = report.daemon();
    membership_.find(world_->machines.at(report.daemon().machine()))->connection.send(order);
  }
}

void Coordinator::lose(MemberId id, const std::string& how) {
  const Member* member = membership_.find(id);
  if (member == nullptr) return;
  const std::string text = fmt::format("lost the machine {}: {}", member->name, how);
  membership_.drop(id);
  membership_.announce(text);
  if (!is_in_world(id)) return;
  world_->lost_a_machine = true;
  close();
  world_->unclosed.erase(id);
}

void Coordinator::leave(MemberId id, int signal) {
  Member& member = *membership_.find(id);
  if (id == own_agent) {
    stop_signal_ = signal;
  } else {
    membership_.announce(member.name + " is leaving");
    member.leave_signal = signal;
  }
  if (is_in_world(id)) {
    stop(signal == SIGINT ? SIGINT : SIGTERM);
  } else if (id != own_agent) {
    membership_.dismiss(id, exit_code::after_signal(signal), "");
  }
}

void Coordinator::tick() {
  for (const MemberId id : membership_.exchange_heartbeats()) {
    lose(id,
         fmt::format("it has been silent for {} s", context_.settings.heartbeat_timeout.count()));
  }
  if (world_ && !world_->close_deadline) supervise();
  if (world_ && world_->close_deadline) await_closing();
  if (!world_ && membership_.find(own_agent) != nullptr) gather();
}

void Coordinator::gather() {
  const Settings& settings = context_.settings;
  if (stop_signal_ != 0) return finish_on_request();
  const int size = membership_.size();
  if (size >= settings.min_machines) {
    // Machines that are started together should begin together. Later worlds wait for nobody.
    const bool may_wait = worlds_ == 0 && size < settings.max_machines;
    if (!may_wait || now() - latest_arrival_ >= settings.last_call_timeout) open();
    return;
  }
  if (!waiting_since_) waiting_since_ = now();
  const Seconds left = settings.join_timeout - (now() - *waiting_since_);
  if (left.count() < 0) {
    finish(
        exit_code::failure,
        fmt::format("only {} of the {} machines needed are here after {} s; start the others, or "
                    "wait longer with --rdzv-conf join_timeout=SECONDS",
                    size, settings.min_machines, settings.join_timeout.count()));
  } else if (std::exchange(announced_size_, size) != size) {
    membership_.announce(
        fmt::format("waiting up to {:.0f} s for machines: {} of the {} needed are here",
                    left.count(), size, settings.min_machines));
  }
}

void Coordinator::open() {
  std::vector<MemberId> machines = membership_.in_order();
  machines.resize(std::min(membership_.size(), context_.settings.max_machines));
  launch::Order order;
  launch::World& world = *order.mutable_open();
  world.set_restarts(worlds_++);
  world.set_peer_address(control::loopback_address);
  int ranks = 0;
  std::string layout;
  for (const MemberId id : machines) {
    const Member& member = *membership_.find(id);
    const int count = member.join.ranks();
    world.add_ranks(count);
    if (!control::is_loopback(member.join.address()) &&
        control::is_loopback(world.peer_address())) {
      world.set_peer_address(member.join.address());
    }
    layout += count == 1 ? fmt::format("\n  rank {}", ranks)
                         : fmt::format("\n  ranks {} to {}", ranks, ranks + count - 1);
    layout += " on " + member.name;
    ranks += count;
  }
  if (context_.settings.endpoint) {
    membership_.announce(fmt::format(
        "starting {} rank{} on {} machine{}; each shows its own output{}", ranks,
        ranks == 1 ? "" : "s", machines.size(), machines.size() == 1 ? "" : "s", layout));
  }
  for (const MemberId id : machines) {
    membership_.find(id)->connection.send(order);
    world.set_machine(world.machine() + 1);
  }
  world_ = World{std::move(machines), ExitAnalysis(ranks, world.ranks_size() > 1)};
  waiting_since_.reset();
  announced_size_ = 0;
}

void Coordinator::send_to_world(const launch::Order& order) {
  for (const MemberId id : world_->machines) {
    if (const Member* member = membership_.find(id)) member->connection.send(order);
  }
}

bool Coordinator::is_in_world(MemberId id) const {
  return world_ && std::ranges::find(world_->machines, id) != world_->machines.end();
}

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
  if (world_->unclosed.empty()) conclude(*std::exchange(world_, std::nullopt));
}

void Coordinator::conclude(const World& world) {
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
