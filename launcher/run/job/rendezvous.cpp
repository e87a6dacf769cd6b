#include <algorithm>
#include <thread>
#include <utility>

#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/job/rendezvous.h>

namespace lockstep::launcher {
namespace {

using control::CallEnd;
using control::Stream;

constexpr const char* attend_method = "/lockstep.launch.Rendezvous/Attend";
constexpr const char* connection_closed = "its connection has closed";
constexpr Seconds pause_between_attempts{0.25};
/// A coordinator that is just starting or ending can look like a stranger, but not for long.
constexpr Seconds time_to_be_sure{1};
constexpr Seconds time_to_hang_up{2};
/// A connection that was only reset is made again sooner than this, and then nobody need take over.
constexpr Seconds time_to_reconnect{0.5};
constexpr Seconds time_to_follow_referral{3};

/// The address to listen at. Empty if the endpoint is not this machine's.
std::string listening_address(const Endpoint& endpoint, const std::vector<std::string>& addresses,
                              bool is_told_to) {
  const auto own = std::ranges::find_if(addresses, control::is_own);
  const bool is_ours = own != addresses.end();
  if (is_ours && (*own == endpoint.host || endpoint.host == "localhost")) return *own;
  // Others may know the name by another address than this machine does, such as 127.0.1.1.
  return is_ours || is_told_to || endpoint.host == control::host_name() ? "::" : "";
}

template <class Message>
Connection<Message> connection_over(const std::shared_ptr<Stream>& stream) {
  return {[stream](const Message& message) { stream->send(message.SerializeAsString()); },
          [stream] { stream->cancel(); }};
}

}  // namespace

Rendezvous::Rendezvous(Context context, const control::Secret& secret, Agent& agent,
                       launch::Join introduction)
    : context_(context),
      secret_(secret),
      agent_(agent),
      introduction_(std::move(introduction)),
      client_(context.loop, secret) {}

Rendezvous::Result Rendezvous::search() {
  if (!searching_since_) {
    searching_since_ = now();
    if (has_joined_before_ && !agent_.was_sent_on()) {
      context_.console.say(
          fmt::format("trying to rejoin for {} s", context_.settings.rejoin_timeout.count()));
    }
  }
  if (lookup_.valid() && lookup_.wait_for(Seconds(0)) == std::future_status::ready &&
      start_attempt(lookup_.get()) == Result::hosts) {
    return Result::hosts;
  }
  const Seconds patience = agent_.was_sent_on() ? time_to_follow_referral : time_to_reconnect;
  if (now() - *searching_since_ > patience && may_take_over() && take_over()) return Result::hosts;
  check_deadlines();
  if (!lookup_.valid() && !attempt_ && now() >= next_attempt_) start_lookup();
  return Result::searching;
}

/// A coordinator that has yielded to one that then does not answer resumes, whatever its machines.
bool Rendezvous::may_take_over() const {
  return server_ || allows_takeover(agent_.succession(), context_.settings.min_machines);
}

bool Rendezvous::take_over() {
  const auto& machines = agent_.succession().machines();
  const auto own =
      std::ranges::find(machines, introduction_.id(), &launch::Succession::Machine::id);
  // Only one launcher on a host gets the port, and the others there join it.
  if (!server_ && (now() < next_takeover_ || own == machines.end() || !listen_at(own->address())))
    return false;
  if (attempt_ && attempt_->call) attempt_->call->cancel();
  attempt_.reset();
  return true;
}

bool Rendezvous::listen_at(const std::string& address) {
  next_takeover_ = now() + time_to_be_sure;
  server_.emplace(context_.loop, secret_,
                  control::with_port(address, context_.settings.endpoint->port),
                  std::bind_front(&Rendezvous::take_call, this));
  if (server_->port() == 0) server_.reset();
  return server_.has_value();
}

void Rendezvous::check_deadlines() const {
  const Settings& settings = context_.settings;
  const Seconds searched = now() - *searching_since_;
  if (has_joined_before_ && searched >= settings.rejoin_timeout) {
    detail::fail(
        "the coordinator at {} has gone, or this machine is cut off from it. Start the "
        "same command again to rejoin, or on all machines to resume",
        endpoint_text());
  }
  if (!has_joined_before_ && searched > settings.join_timeout) {
    detail::fail(
        "no coordinator has answered at {} in {} s ({}); start lockstep run on that "
        "machine, or wait longer with --rdzv-conf join_timeout=SECONDS",
        endpoint_text(), settings.join_timeout.count(),
        latest_problem_.empty() ? "no answer" : latest_problem_);
  }
}

// A name lookup cannot be cancelled, so its thread owns all that it uses and may be left behind.
void Rendezvous::start_lookup() {
  std::packaged_task look_up(
      [host = context_.settings.endpoint->host] { return control::resolve(host); });
  lookup_ = look_up.get_future();
  std::thread(std::move(look_up)).detach();
}

Rendezvous::Result Rendezvous::start_attempt(std::vector<std::string> addresses) {
  const Endpoint& endpoint = *context_.settings.endpoint;
  endpoint_addresses_ = addresses;
  // A former member takes the coordinator's place only through an election.
  const std::optional<bool> hosts = has_joined_before_ ? false : context_.settings.coordinates;
  const std::string own = listening_address(endpoint, addresses, hosts.value_or(false));
  if (!own.empty() && addresses.empty()) addresses.emplace_back(control::loopback_address);
  const bool tries_to_host = !own.empty() && hosts.value_or(true);
  if (tries_to_host) {
    is_at_endpoint_ = listen_at(own);
    if (is_at_endpoint_) return Result::hosts;
    if (hosts.has_value()) addresses.clear();  // It was told to host, so it joins no other.
  }
  if (has_joined_before_) {
    // This machine's own port would only send it on to where it is going.
    if (server_) std::erase_if(addresses, control::is_own);
    std::erase(addresses, agent_.coordinator_address());
    addresses.insert(addresses.begin(), agent_.coordinator_address());
  }
  attempt_ = {std::move(addresses), tries_to_host};
  call_next_address({.was_refused = true, .reason = "the name has no address"});
  return Result::searching;
}

void Rendezvous::call_next_address(const CallEnd& previous) {
  std::vector<std::string>& addresses = attempt_->addresses_left;
  attempt_->all_have_refused = attempt_->all_have_refused && previous.was_refused;
  if (addresses.empty() || previous.is_stranger) return end_attempt(previous);
  const std::string address = addresses.front();
  addresses.erase(addresses.begin());

  const std::shared_ptr<Stream> stream =
      client_.call(control::with_port(address, context_.settings.endpoint->port), attend_method);
  attempt_->call = stream;
  const auto on_open = [this, weak = std::weak_ptr(stream), address] {
    join_through(weak.lock(), address);
  };
  const auto on_message = [this](const std::string& bytes) {
    if (launch::Order order; order.ParseFromString(bytes)) agent_.receive(order);
  };
  const auto on_close = [this](const CallEnd& end) {
    attempt_ ? call_next_address(end) : agent_.lose_coordinator(connection_closed);
  };
  stream->start({on_open, on_message, on_close});
}

void Rendezvous::join_through(const std::shared_ptr<Stream>& stream, const std::string& address) {
  has_joined_before_ = true;
  attempt_.reset();
  searching_since_.reset();
  stranger_since_.reset();
  latest_problem_.clear();
  agent_.join(connection_over<launch::Report>(stream), address, introduction_);
}

void Rendezvous::end_attempt(const CallEnd& end) {
  const bool port_is_taken = attempt_->port_is_taken;
  const bool all_have_refused = std::exchange(attempt_, std::nullopt)->all_have_refused;
  next_attempt_ = now() + pause_between_attempts;
  if (may_take_over()) return;
  if (has_joined_before_ && all_have_refused) {
    detail::fail(
        "the coordinator at {} has gone, so the job has ended. Start it again on all machines to "
        "resume",
        endpoint_text());
  }
  if (!end.is_stranger && !port_is_taken) {
    stranger_since_.reset();
    if (std::exchange(latest_problem_, end.reason) != end.reason && !has_joined_before_) {
      const Seconds left = context_.settings.join_timeout - (now() - *searching_since_);
      context_.console.say(fmt::format("waiting up to {:.0f} s for the coordinator at {} ({})",
                                       left.count(), endpoint_text(), end.reason));
    }
    return;
  }
  if (!stranger_since_) stranger_since_ = now();
  if (now() - *stranger_since_ < time_to_be_sure) return;
  if (port_is_taken) {
    detail::fail(
        "cannot listen at {}: the port is in use by another program, or by a job with "
        "another LOCKSTEP_TOKEN, or is not open to this user. Use that job's token, or "
        "another port",
        endpoint_text());
  }
  detail::fail(
      "authentication failed at {}: the coordinator there has another LOCKSTEP_TOKEN, or "
      "another program is using the port",
      endpoint_text());
}

void Rendezvous::admit_to(Coordinator& coordinator) {
  context_.console.say(std::exchange(has_joined_before_, true)
                           ? "this machine offers to coordinate in place of the lost one"
                           : fmt::format("this machine coordinates, at {}", endpoint_text()));
  searching_since_.reset();
  coordinator_ = &coordinator;
  election_.emplace(context_, client_, coordinator);
}

void Rendezvous::stop_admitting() {
  election_.reset();
  coordinator_ = nullptr;
}

// A coordinator elsewhere keeps calling the endpoint, where a launcher that is started again would
// otherwise begin a job of its own.
void Rendezvous::canvass() {
  if (coordinator_ == nullptr) return;
  std::vector<std::string> addresses = coordinator_->missing_addresses();
  if (!is_at_endpoint_) {
    if (lookup_.valid() && lookup_.wait_for(Seconds(0)) == std::future_status::ready) {
      endpoint_addresses_ = lookup_.get();
      next_attempt_ = now() + time_to_be_sure;
    }
    if (!lookup_.valid() && now() >= next_attempt_) start_lookup();
    std::ranges::copy_if(
        endpoint_addresses_, std::back_inserter(addresses),
        [&](const std::string& address) { return !coordinator_->has_member_at(address); });
  }
  election_->canvass(addresses);
}

void Rendezvous::send_on(const std::shared_ptr<Stream>& stream) {
  if (agent_.is_idle()) return stream->cancel();
  launch::Order order;
  order.set_moved(agent_.coordinator_address());
  stream->start({.on_message = [](const std::string& /*join*/) {}});
  stream->send(order.SerializeAsString());
}

// An agent is a member for as long as its call lasts. Its first report must be a Join.
void Rendezvous::take_call(const std::string& method, const std::shared_ptr<Stream>& stream) {
  if (method == Election::method && election_) return election_->take_call(stream);
  if (method != attend_method) return stream->cancel();
  if (coordinator_ == nullptr) return send_on(stream);
  const MemberId id = ++latest_member_;
  const auto on_message = [this, id, weak = std::weak_ptr(stream),
                           is_first = true](const std::string& bytes) mutable {
    if (coordinator_ == nullptr || coordinator_->has_yielded()) return weak.lock()->cancel();
    launch::Report report;
    const bool is_valid = report.ParseFromString(bytes);
    if (!std::exchange(is_first, false)) {
      if (is_valid) coordinator_->receive(id, report);
    } else if (is_valid && report.has_join()) {
      coordinator_->join(id, connection_over<launch::Order>(weak.lock()), report.join());
    } else {
      weak.lock()->cancel();
    }
  };
  const auto on_close = [this, id](const CallEnd&) {
    if (coordinator_ != nullptr && !coordinator_->has_yielded())
      coordinator_->lose(id, connection_closed);
  };
  stream->start({.on_message = on_message, .on_close = on_close});
}

void Rendezvous::wait_for_hang_ups() {
  if (server_) context_.loop.run_until(time_to_hang_up, [&] { return !server_->has_open_calls(); });
}

std::string Rendezvous::endpoint_text() const {
  return control::with_port(context_.settings.endpoint->host, context_.settings.endpoint->port);
}

}  // namespace lockstep::launcher
