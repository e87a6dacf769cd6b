#include <lockstep/launcher/run/elastic/meeting.h>
#include <lockstep/launcher/run/elastic/sighting.h>
#include <lockstep/launcher/run/system/addresses.h>

namespace lockstep::launcher {
namespace {

constexpr Seconds pause_between_attempts{0.25};
/// A coordinator that is just starting or ending can look like a stranger, but not for long.
constexpr Seconds time_to_be_sure{1};

}  // namespace

Meeting::Meeting(Site site, const detail::Secret& secret) : site_(site), secret_(secret) {}
Meeting::~Meeting() = default;

std::optional<Meeting::Role> Meeting::search() {
  const Settings& settings = site_.settings;
  const Seconds now = site_.loop.now();
  if (!searching_since_) {
    searching_since_ = now;
    if (found_)
      site_.console.say(fmt::format("trying to rejoin for {} s", settings.rejoin_timeout.count()));
  }

  if (attempt_.valid() && attempt_.wait_for(Seconds(0)) == std::future_status::ready) {
    std::unique_ptr<Sighting> sighting = attempt_.get();
    if (sighting->reception || sighting->channel) {
      found_ = std::move(sighting);
      searching_since_.reset();
      strange_since_.reset();
      latest_problem_.clear();
      return Role{found_->reception != nullptr, found_->address};
    }
    weigh_failure(*sighting);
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

void Meeting::start_attempt() {
  // One that has been a member never takes the coordinator's place, and splits the job in two.
  const std::optional<bool> coordinates = found_ ? false : site_.settings.coordinates;
  // A name lookup cannot be given up, so the thread owns all that it uses and may be left behind.
  std::packaged_task look([endpoint = *site_.settings.endpoint, coordinates, secret = secret_] {
    return std::make_unique<Sighting>(look_at(endpoint, coordinates, secret));
  });
  attempt_ = look.get_future();
  std::thread(std::move(look)).detach();
}

void Meeting::weigh_failure(const Sighting& sighting) {
  if (found_ && sighting.is_refused) {
    detail::fail(
        "the coordinator at {} has gone, so the job has ended. Start it again on all machines to "
        "resume",
        endpoint_text());
  }
  if (!sighting.is_stranger && !sighting.port_is_taken) {
    strange_since_.reset();
    if (std::exchange(latest_problem_, sighting.problem) != sighting.problem && !found_) {
      const Seconds left = site_.settings.join_timeout - (site_.loop.now() - *searching_since_);
      site_.console.say(fmt::format("waiting up to {:.0f} s for the coordinator at {} ({})",
                                    left.count(), endpoint_text(), sighting.problem));
    }
    return;
  }
  if (!strange_since_) strange_since_ = site_.loop.now();
  if (site_.loop.now() - *strange_since_ < time_to_be_sure) return;
  if (sighting.port_is_taken) {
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

std::string Meeting::endpoint_text() const {
  return with_port(site_.settings.endpoint->host, site_.settings.endpoint->port);
}

void Meeting::admit_to(Coordinator& coordinator) {
  site_.console.say(fmt::format("this machine coordinates, at {}", endpoint_text()));
  found_->reception->admit_to(coordinator, site_.loop);
}

Line<launch::Report> Meeting::call(Agent& agent) {
  call_ = std::make_unique<Call>(found_->channel, agent, site_.loop);
  return call_->line();
}

void Meeting::close(bool gently) {
  call_.reset();
  if (found_ && found_->reception) found_->reception->close(Seconds(gently ? 2 : 0));
}

}  // namespace lockstep::launcher
