#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/elastic/probe.h>
#include <lockstep/launcher/run/job/rendezvous.h>

namespace lockstep::launcher {
namespace {

constexpr Seconds pause_between_attempts{0.25};
/// A coordinator that is just starting or ending can look like a stranger, but not for long.
constexpr Seconds time_to_be_sure{1};

}  // namespace

Rendezvous::Rendezvous(Context context, const detail::Secret& secret)
    : context_(context), secret_(secret) {}
Rendezvous::~Rendezvous() = default;

std::optional<Rendezvous::Role> Rendezvous::search() {
  const Settings& settings = context_.settings;
  const Seconds now = context_.loop.now();
  if (!searching_since_) {
    searching_since_ = now;
    if (found_)
      context_.console.say(
          fmt::format("trying to rejoin for {} s", settings.rejoin_timeout.count()));
  }

  if (attempt_.valid() && attempt_.wait_for(Seconds(0)) == std::future_status::ready) {
    std::unique_ptr<Probe> probe = attempt_.get();
    if (probe->reception || probe->channel) {
      found_ = std::move(probe);
      searching_since_.reset();
      strange_since_.reset();
      latest_problem_.clear();
      return Role{found_->reception != nullptr, found_->address};
    }
    weigh_failure(*probe);
    next_attempt_ = now + pause_between_attempts;
  }

  if (found_ && now - *searching_since_ >= settings.rejoin_timeout) {
    detail::fail(
        "the coordinator at {} has gone, or this machine is cut off from it. Start the "
        "same command again to rejoin, or on all machines to resume",
        endpoint_text());
  }
  if (!found_ && now - *searching_since_ > settings.join_timeout) {
    detail::fail(
        "no coordinator has answered at {} in {} s ({}); start lockstep run on that "
        "machine, or wait longer with --rdzv-conf join_timeout=SECONDS",
        endpoint_text(), settings.join_timeout.count(),
        latest_problem_.empty() ? "no answer" : latest_problem_);
  }
  if (!attempt_.valid() && now >= next_attempt_) start_attempt();
  return std::nullopt;
}

void Rendezvous::start_attempt() {
  // One that has been a member never takes the coordinator's place, and splits the job in two.
  const std::optional<bool> coordinates = found_ ? false : context_.settings.coordinates;
  // A name lookup cannot be given up, so the thread owns all that it uses and may be left behind.
  std::packaged_task look([endpoint = *context_.settings.endpoint, coordinates, secret = secret_] {
    return std::make_unique<Probe>(look_at(endpoint, coordinates, secret));
  });
  attempt_ = look.get_future();
  std::thread(std::move(look)).detach();
}

void Rendezvous::weigh_failure(const Probe& probe) {
  if (found_ && probe.is_refused) {
    detail::fail(
        "the coordinator at {} has gone, so the job has ended. Start it again on all machines to "
        "resume",
        endpoint_text());
  }
  if (!probe.is_stranger && !probe.port_is_taken) {
    strange_since_.reset();
    if (std::exchange(latest_problem_, probe.problem) != probe.problem && !found_) {
      const Seconds left =
          context_.settings.join_timeout - (context_.loop.now() - *searching_since_);
      context_.console.say(fmt::format("waiting up to {:.0f} s for the coordinator at {} ({})",
                                       left.count(), endpoint_text(), probe.problem));
    }
    return;
  }
  if (!strange_since_) strange_since_ = context_.loop.now();
  if (context_.loop.now() - *strange_since_ < time_to_be_sure) return;
  if (probe.port_is_taken) {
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

std::string Rendezvous::endpoint_text() const {
  return with_port(context_.settings.endpoint->host, context_.settings.endpoint->port);
}

void Rendezvous::admit_to(Coordinator& coordinator) {
  context_.console.say(fmt::format("this machine coordinates, at {}", endpoint_text()));
  found_->reception->admit_to(coordinator, context_.loop);
}

Connection<launch::Report> Rendezvous::call(Agent& agent) {
  call_ = std::make_unique<Call>(found_->channel, agent, context_.loop);
  return call_->line();
}

void Rendezvous::close(bool gently) {
  call_.reset();
  if (found_ && found_->reception) found_->reception->close(Seconds(gently ? 2 : 0));
}

}  // namespace lockstep::launcher
