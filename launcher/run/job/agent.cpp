#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/job/agent.h>

namespace lockstep::launcher {

void Agent::join(Connection<launch::Report> connection, std::string coordinator_address,
                 launch::Join introduction) {
  connection_ = std::move(connection);
  coordinator_address_ = std::move(coordinator_address);
  heartbeat_ = control::HeartbeatTimer(context_.loop, context_.settings.heartbeat_timeout);
  was_sent_on_ = false;
  launch::Report report;
  *report.mutable_join() = std::move(introduction);
  *report.mutable_join()->mutable_known() = succession_;
  report.mutable_join()->set_address(control::source_towards(coordinator_address_));
  connection_->send(report);
}

void Agent::receive(const launch::Order& order) {
  if (!connection_) return;
  heartbeat_.heard();
  switch (order.kind_case()) {
    case launch::Order::kWelcome: {
      heartbeat_ =
          control::HeartbeatTimer(context_.loop, Seconds(order.welcome().heartbeat_timeout()));
      Environment offered;
      for (const std::string& variable : order.welcome().variables()) assign(offered, variable);
      environment_.merge(offered);
      break;
    }
    case launch::Order::kNotice:
      context_.console.say(order.notice());
      break;
    case launch::Order::kOpen:
      open(order.open());
      break;
    case launch::Order::kDaemon:
      if (ranks_) ranks_->start_daemon(order.daemon().command());
      break;
    case launch::Order::kStop:
      if (ranks_) ranks_->stop(order.stop());
      break;
    case launch::Order::kClose:
      is_closing_ = true;
      break;
    case launch::Order::kSuccession: {
      succession_ = order.succession();
      launch::Report report;
      report.set_confirmed(succession_.serial());
      connection_->send(report);
      break;
    }
    case launch::Order::kMoved:
      coordinator_address_ = order.moved();
      was_sent_on_ = true;
      context_.console.say(fmt::format("the job's coordinator is at {}", coordinator_address_));
      if (leave_signal_ != 0) exit_code_ = exit_code::after_signal(leave_signal_);
      std::exchange(connection_, std::nullopt)->hang_up();
      break;
    case launch::Order::kFinish:
      if (!order.finish().text().empty()) context_.console.say(order.finish().text());
      exit_code_ = order.finish().code();
      std::exchange(connection_, std::nullopt)->hang_up();
      break;
    default:
      break;
  }
}

void Agent::open(const launch::World& world) {
  Environment environment = environment_;
  environment["LOCKSTEP_INTERFACE"] = choose_interface(world);
  if (context_.settings.endpoint) {
    context_.console.say(fmt::format("this is machine {}, on the interface {}", world.machine(),
                                     environment["LOCKSTEP_INTERFACE"]));
  }
  ranks_.emplace(context_, world, environment, connection_->send);
}

void Agent::finish_closing() {
  is_closing_ = false;
  if (ranks_ && connection_) ranks_->report_failures();
  ranks_.reset();
  if (!connection_) {
    context_.console.say(loss_);
    if (leave_signal_ != 0) exit_code_ = exit_code::after_signal(leave_signal_);
    return;
  }
  launch::Report report;
  report.mutable_closed();
  connection_->send(report);
}

std::string Agent::choose_interface(const launch::World& world) const {
  if (!context_.settings.interface.empty()) return context_.settings.interface;
  const std::string& peer =
      control::is_loopback(coordinator_address_) ? world.peer_address() : coordinator_address_;
  std::string interface = control::interface_towards(peer);
  if (interface.empty()) {
    detail::fail("run: no interface that is up leads to {}; name one with --interface", peer);
  }
  return interface;
}

void Agent::lose_coordinator(const std::string& how) {
  if (!connection_) return;
  std::exchange(connection_, std::nullopt)->hang_up();
  loss_ = fmt::format("lost the coordinator at {}: {}{}", coordinator_address_, how,
                      ranks_ ? ". This machine's ranks have been ended" : "");
  is_closing_ = true;
  if (!ranks_) finish_closing();
}

void Agent::leave(int signal) {
  if (leave_signal_ != 0 || exit_code_) return;
  leave_signal_ = signal;
  if (!connection_) {
    exit_code_ = exit_code::after_signal(signal);
    return;
  }
  if (ranks_) {
    context_.console.say(fmt::format("stopping on {}; Ctrl-C now kills the ranks without saving",
                                     signal_name(signal)));
  }
  launch::Report report;
  report.set_leave(signal);
  connection_->send(report);
}

std::vector<int> Agent::descriptors() const {
  return ranks_ ? ranks_->descriptors() : std::vector<int>();
}

void Agent::tick() {
  if (ranks_) ranks_->tick();
  if (is_closing_ && (!ranks_ || ranks_->are_ready_to_end())) finish_closing();
  if (!connection_) return;
  if (heartbeat_.take_due()) {
    launch::Report report;
    report.mutable_heartbeat();
    connection_->send(report);
  }
  if (heartbeat_.has_timed_out()) {
    lose_coordinator(fmt::format("it has been silent for {} s", heartbeat_.timeout().count()));
  }
}

}  // namespace lockstep::launcher
