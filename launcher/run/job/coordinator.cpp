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
  if (!membership_.admit(id, std::move(connection), join)) return;
  if (!world_ && join.known().serial() > quorum_.latest().serial()) adopt(join.known());
  if (id == own_agent) return;
  if (world_ && !world_->close_deadline) publish_succession();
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
  if (report.has_confirmed()) return quorum_.confirm(member->join.id(), report.confirmed());
  if (!is_in_world(id)) return;
  if (report.has_trained() && !std::exchange(world_->has_trained, true)) {
    policy_.note_training(world_->identities);
    if (!std::exchange(has_trained_, true)) publish_succession();
  }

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
  // No partition can come between the launchers of one host.
  if (control::is_loopback(member->join.address())) quorum_.note_departure(member->join.id());
  membership_.drop(id);
  membership_.announce(text);
  if (world_ && !world_->close_deadline && !is_in_world(id)) publish_succession();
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
    dismiss(id, exit_code::after_signal(signal), "");
  }
}

void Coordinator::dismiss(MemberId id, int code, const std::string& text) {
  quorum_.note_departure(membership_.find(id)->join.id());
  membership_.dismiss(id, code, text);
}

// ---- succession ---------------------------------------------------------------------------------

void Coordinator::adopt(const launch::Succession& succession) {
  quorum_.adopt(succession);
  worlds_ = succession.worlds();
  failures_ = succession.failures();
  has_trained_ = succession.has_trained();
  for (const auto& machine : succession.machines()) {
    if (has_trained_) policy_.note_training({{machine.id(), 0}});
  }
}

void Coordinator::publish_succession() {
  const std::vector<const launch::Join*> joins = membership_.joins();
  if (!context_.settings.endpoint || quorum_.objection_to(joins)) return;
  launch::Order order;
  launch::Succession& succession = *order.mutable_succession();
  succession.set_serial(quorum_.latest().serial() + 1);
  succession.set_worlds(worlds_);
  succession.set_failures(failures_);
  succession.set_has_trained(has_trained_);
  for (const launch::Join* join : joins) {
    auto& machine = *succession.add_machines();
    machine.set_id(join->id());
    machine.set_host(join->host());
    machine.set_address(join->address());
    // This machine's agent has joined over loopback, but the others need an address that they
    // reach.
    if (!control::is_loopback(join->address()))
      succession.mutable_machines(0)->set_address(control::source_towards(join->address()));
  }
  quorum_.propose(succession);
  membership_.send_to_all(order);
}

launch::Standing Coordinator::standing() const {
  const std::vector<const launch::Join*> joins = membership_.joins();
  const auto& machines = quorum_.latest().machines();
  launch::Standing standing;
  standing.set_serial(quorum_.latest().serial());
  standing.set_has_quorum(!quorum_.objection_to(joins));
  standing.set_id(joins.empty() ? 0 : joins.front()->id());
  standing.set_place(static_cast<int>(
      std::ranges::find(machines, standing.id(), &launch::Succession::Machine::id) -
      machines.begin()));
  return standing;
}

bool Coordinator::has_member_at(const std::string& address) const {
  return control::is_own(address) ||
         std::ranges::count(membership_.joins(), address, &launch::Join::address) > 0;
}

std::vector<std::string> Coordinator::missing_addresses() const {
  std::vector<std::string> addresses;
  if (world_ || !quorum_.objection_to(membership_.joins())) return addresses;
  for (const auto& machine : quorum_.latest().machines()) {
    if (!has_member_at(machine.address())) addresses.push_back(machine.address());
  }
  return addresses;
}

void Coordinator::yield_to(const std::string& address) {
  if (world_ || std::exchange(has_yielded_, true)) return;
  launch::Order order;
  order.set_moved(address);
  membership_.send_to_all(order);
}

// ---- worlds -------------------------------------------------------------------------------------

void Coordinator::tick() {
  if (has_yielded_) return;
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
  if (const auto objection = quorum_.objection_to(membership_.joins())) {
    if (quorum_.is_taking_over()) {
      return wait_for_machines(
          *objection, settings.rejoin_timeout,
          "the coordinator has gone, or this machine is cut off from it. Start the same command "
          "again to rejoin, or on all machines to resume");
    }
    return wait_for_machines(
        *objection, settings.join_timeout,
        "the others may be training without them. Bring those back, or start the job again");
  }
  if (size < settings.min_machines) {
    return wait_for_machines(
        fmt::format("{} of the {} machines needed are here", size, settings.min_machines),
        settings.join_timeout,
        "start the others, or wait longer with --rdzv-conf join_timeout=SECONDS");
  }
  // Machines that are started together should begin together. Later worlds wait only for the rest
  // of an election.
  const bool awaits_voters =
      quorum_.is_taking_over() && size < quorum_.latest().machines_size() - 1;
  const bool may_wait = (worlds_ == 0 || awaits_voters) && size < settings.max_machines;
  if (!may_wait || now() - latest_arrival_ >= settings.last_call_timeout) open();
}

void Coordinator::wait_for_machines(const std::string& problem, Seconds limit,
                                    const std::string& advice) {
  if (!waiting_since_) waiting_since_ = now();
  const Seconds left = limit - (now() - *waiting_since_);
  if (left.count() < 0) {
    finish(exit_code::failure,
           fmt::format("only {} after {} s; {}", problem, limit.count(), advice));
  } else if (std::exchange(announced_problem_, problem) != problem) {
    membership_.announce(
        fmt::format("waiting up to {:.0f} s for machines: {}", left.count(), problem));
  }
}

void Coordinator::open() {
  std::vector<MemberId> machines = membership_.in_order();
  machines.resize(std::min(membership_.size(), context_.settings.max_machines));
  launch::Order order;
  launch::World& world = *order.mutable_open();
  world.set_restarts(worlds_++);
  world.set_restarts_left(std::max(context_.settings.max_restarts - failures_, 0));
  publish_succession();
  std::vector<RestartPolicy::Machine> identities;
  world.set_peer_address(control::loopback_address);
  int ranks = 0;
  std::string layout;
  for (const MemberId id : machines) {
    const Member& member = *membership_.find(id);
    const int count = member.join.ranks();
    world.add_ranks(count);
    identities.push_back({member.join.id(), count});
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
  world.set_master_port(context_.settings.master_port.value_or(control::free_port()));
  for (const MemberId id : machines) {
    Member& member = *membership_.find(id);
    const std::string& address = member.join.address();
    const bool is_here = address.empty() || control::is_loopback(address);
    world.set_master_address(control::source_towards(is_here ? world.peer_address() : address));
    member.connection.send(order);
    world.set_machine(world.machine() + 1);
  }
  world_ = World{std::move(machines), ExitAnalysis(ranks, world.ranks_size() > 1)};
  world_->identities = std::move(identities);
  waiting_since_.reset();
  announced_problem_.clear();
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
  // Even where heartbeats never time out, one silent machine must not hold up all the others. Where
  // they do, a machine that is alive may take as long for an emergency save as for any other.
  const Settings& settings = context_.settings;
  world_->close_deadline = now() + std::max(settings.heartbeat_timeout, default_heartbeat_timeout);
  if (settings.heartbeat_timeout.count() > 0) *world_->close_deadline += settings.stop_timeout;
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

  if (outcome.kind == Kind::failed && !was_cut_short) {
    if (!restart_after_failure(world, outcome)) return finish(outcome.code, summary_of(outcome));
  } else if (outcome.kind == Kind::saved && !world.stop_deadline) {
    return finish(outcome.code, summary_of(outcome));  // The request came from elsewhere.
  } else if (outcome.kind == Kind::interrupted) {
    membership_.announce(summary_of(outcome));
  }
  for (const MemberId id : membership_.in_order()) {
    if (const int signal = membership_.find(id)->leave_signal; signal != 0) {
      dismiss(id, code_after_stop(outcome, signal), "this machine has left the job");
    }
  }
}

bool Coordinator::restart_after_failure(const World& world, const Outcome& outcome) {
  const auto newcomer =
      world.has_trained ? std::nullopt : policy_.newcomer_at_fault(outcome, world.identities);
  if (newcomer) {
    const MemberId id = world.machines[*newcomer];
    const std::string name = membership_.find(id)->name;
    dismiss(id, outcome.code,
            "this machine is turned away, since the job failed when it joined. First cause: " +
                outcome.cause);
    membership_.announce(
        fmt::format("turned away {}, since the job failed when it joined. First cause: {}", name,
                    outcome.cause));
    return true;
  }
  if (world.has_trained && !world.stop_deadline && policy_.forgives(outcome)) {
    membership_.announce(fmt::format(
        "a connection between the machines was lost, so the job restarts: {}", outcome.cause));
    return true;
  }
  const int allowed = context_.settings.max_restarts;
  if (failures_ >= allowed) return false;
  membership_.announce(
      fmt::format("{}\nrestart {} of {}", summary_of(outcome), ++failures_, allowed));
  return true;
}

void Coordinator::finish_on_request() {
  finish(code_after_stop(latest_outcome_, stop_signal_),
         worlds_ == 0 ? "the job was stopped before it began" : summary_of(latest_outcome_));
}

void Coordinator::finish(int code, const std::string& text) {
  for (const MemberId id : membership_.in_order()) membership_.dismiss(id, code, text);
}

}  // namespace lockstep::launcher
