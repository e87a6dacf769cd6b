#include <algorithm>

#include <lockstep/launcher/run/job/membership.h>
#include <lockstep/launcher/run/system/processes.h>

namespace lockstep::launcher {
namespace {

using Facts = google::protobuf::Map<std::string, std::string>;

/// Describes the entries in which two machines differ. An entry that only one has is ignored.
std::string differences(const Facts& theirs, const Facts& ours) {
  std::string text;
  for (const auto& [name, value] : std::map<std::string, std::string>(ours.begin(), ours.end())) {
    const auto found = theirs.find(name);
    if (found == theirs.end() || found->second == value) continue;
    text += fmt::format("{}{} is '{}', and the coordinator's is '{}'", text.empty() ? "" : "; ",
                        name, found->second, value);
  }
  return text;
}

launch::Order welcome(Seconds heartbeat_timeout) {
  Environment shared = current_environment();
  std::erase_if(shared, [](const auto& variable) {
    const std::string& name = variable.first;
    return !name.starts_with("LOCKSTEP_") || name == "LOCKSTEP_INTERFACE" ||
           name == "LOCKSTEP_PLUGIN_PATH";
  });
  launch::Order order;
  launch::Welcome& message = *order.mutable_welcome();
  message.set_heartbeat_timeout(heartbeat_timeout.count());
  for (const std::string& variable : to_assignments(shared)) message.add_variables(variable);
  return order;
}

launch::Order finish_with(int code, const std::string& text) {
  launch::Order order;
  order.mutable_finish()->set_code(code);
  order.mutable_finish()->set_text(text);
  return order;
}

}  // namespace

bool Membership::admit(MemberId id, Connection<launch::Order> connection,
                       const launch::Join& join) {
  const std::string name =
      id == own_agent ? join.host() : fmt::format("{} at {}", join.host(), join.address());
  if (const auto objection = id == own_agent ? std::nullopt : objection_to(join)) {
    context_.console.say(fmt::format("refused {}: {}", name, *objection));
    connection.send(
        finish_with(exit_code::failure, "the coordinator refused this machine: " + *objection));
    return false;
  }
  const Seconds timeout = id == own_agent ? Seconds(0) : context_.settings.heartbeat_timeout;
  connection.send(welcome(timeout));
  members_.emplace(id, Member{std::move(connection), join,
                              control::HeartbeatTimer(context_.loop, timeout), name});
  return true;
}

std::optional<std::string> Membership::objection_to(const launch::Join& join) const {
  if (join.protocol() != launch::VERSION) {
    return fmt::format(
        "its launcher speaks protocol {}, and the coordinator's {}; install the same "
        "version of Lockstep on all machines",
        join.protocol(), static_cast<int>(launch::VERSION));
  }
  if (join.ranks() < 1) return "it offers no ranks";
  const auto own = members_.find(own_agent);
  if (own == members_.end()) return "the job has ended";
  if (const auto text = differences(join.terms(), own->second.join.terms()); !text.empty()) {
    return "its " + text;
  }
  const auto mpi = join.builds().find("Open MPI");
  if (mpi != join.builds().end() && !mpi->second.starts_with("4.") && has_namesake(join)) {
    return fmt::format(
        "another machine is also called '{}', and Open MPI {} cannot tell them apart. Give each "
        "its own host name, or use Open MPI 4.1",
        join.host(), mpi->second);
  }
  const std::string text = differences(join.builds(), own->second.join.builds());
  if (text.empty() || context_.settings.builds_may_differ) return std::nullopt;
  return fmt::format(
      "it has a different build: its {}. Copy one build to all machines, or give the "
      "coordinator --allow-different-builds",
      text);
}

bool Membership::has_namesake(const launch::Join& join) const {
  return std::ranges::any_of(members_, [&](const auto& entry) {
    const auto& [id, member] = entry;
    // At the same address it is the same machine, back before its loss has been noticed.
    return member.join.host() == join.host() &&
           (id == own_agent || member.join.address() != join.address());
  });
}

Member* Membership::find(MemberId id) {
  const auto found = members_.find(id);
  return found != members_.end() ? &found->second : nullptr;
}

void Membership::drop(MemberId id) { members_.extract(id).mapped().connection.hang_up(); }

void Membership::dismiss(MemberId id, int code, const std::string& text) {
  members_.extract(id).mapped().connection.send(finish_with(code, text));
}

std::vector<MemberId> Membership::in_order() const {
  std::vector<MemberId> ids;
  ids.reserve(members_.size());
  for (const auto& [id, member] : members_) ids.push_back(id);
  std::ranges::sort(ids, {}, [&](MemberId id) {
    return std::tuple(id != own_agent, members_.at(id).join.node_rank(), id);
  });
  return ids;
}

void Membership::announce(const std::string& text) {
  launch::Order order;
  order.set_notice(text);
  send_to_all(order);
}

void Membership::send_to_all(const launch::Order& order) {
  for (const auto& [id, member] : members_) member.connection.send(order);
}

std::vector<const launch::Join*> Membership::joins() const {
  std::vector<const launch::Join*> joins;
  for (const MemberId id : in_order()) joins.push_back(&members_.at(id).join);
  return joins;
}

std::vector<MemberId> Membership::exchange_heartbeats() {
  launch::Order order;
  order.mutable_heartbeat();
  std::vector<MemberId> silent;
  for (auto& [id, member] : members_) {
    if (member.heartbeat.has_timed_out()) silent.push_back(id);
    if (member.heartbeat.take_due()) member.connection.send(order);
  }
  return silent;
}

}  // namespace lockstep::launcher
