// Who is in the job, and when a world opens. coordinator_endings.cpp has how one ends.

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/job/coordinator.h>

namespace lockstep::launcher {

void Coordinator::join(MemberId id, Connection<launch::Order> line, const launch::Join& join) {
  if (!membership_.admit(id, std::move(line), join) || id == own_agent) return;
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
  member->pulse.heard(now());
  if (report.has_leave()) return leave(id, report.leave());
  if (!is_in_world(id)) return;

  ExitAnalysis& exits = world_->exits;
  if (report.has_failure()) exits.add_failure(report.failure());
  if (report.has_verdict()) exits.add_verdict(report.verdict());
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
    membership_.find(world_->machines.at(report.daemon().machine()))->line.send(order);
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
  for (const MemberId id : membership_.beat()) {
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
  world.set_peer_address(loopback_address);
  int ranks = 0;
  std::string layout;
  for (const MemberId id : machines) {
    const Member& member = *membership_.find(id);
    const int count = member.join.ranks();
    world.add_ranks(count);
    if (!is_loopback(member.join.address()) && is_loopback(world.peer_address())) {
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
    membership_.find(id)->line.send(order);
    world.set_machine(world.machine() + 1);
  }
  world_ = World{std::move(machines), ExitAnalysis(ranks, world.ranks_size() > 1)};
  waiting_since_.reset();
  announced_size_ = 0;
}

void Coordinator::send_to_world(const launch::Order& order) {
  for (const MemberId id : world_->machines) {
    if (const Member* member = membership_.find(id)) member->line.send(order);
  }
}

bool Coordinator::is_in_world(MemberId id) const {
  return world_ && std::ranges::find(world_->machines, id) != world_->machines.end();
}

}  // namespace lockstep::launcher
