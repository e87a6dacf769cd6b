#include <tuple>

#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/job/election.h>

namespace lockstep::launcher {
namespace {

constexpr Seconds between_rounds{0.25};
constexpr std::size_t most_calls = 8;

auto order_of(const launch::Standing& standing) {
  return std::tuple(standing.serial(), standing.has_quorum(), -standing.place(), standing.id());
}

}  // namespace

Election::~Election() {
  for (const auto& [address, call] : calls_) call->cancel();
  for (const auto& weak : taken_) {
    if (const auto call = weak.lock()) call->cancel();
  }
}

std::string Election::standing_towards(const std::string& address) const {
  launch::Standing standing = coordinator_.standing();
  standing.set_address(control::source_towards(address));
  return standing.SerializeAsString();
}

void Election::consider(const launch::Standing& other, const std::string& address) {
  if (order_of(other) > order_of(coordinator_.standing())) coordinator_.yield_to(address);
}

void Election::canvass(const std::vector<std::string>& addresses) {
  if (context_.loop.now() < next_round_) return;
  next_round_ = context_.loop.now() + between_rounds;
  for (std::size_t left = addresses.size(); left > 0 && calls_.size() < most_calls; --left) {
    const std::string& address = addresses[turn_++ % addresses.size()];
    if (calls_.contains(address)) continue;
    const auto call = calls_[address] =
        client_.call(control::with_port(address, context_.settings.endpoint->port), method);
    const auto on_message = [this, address](const std::string& bytes) {
      if (launch::Standing other; other.ParseFromString(bytes)) consider(other, address);
      calls_.extract(address).mapped()->cancel();
    };
    call->start({.on_message = on_message,
                 .on_close = [this, address](const control::CallEnd&) { calls_.erase(address); }});
    call->send(standing_towards(address));
  }
}

void Election::take_call(const std::shared_ptr<control::Stream>& call) {
  std::erase_if(taken_, [](const auto& weak) { return weak.expired(); });
  taken_.push_back(call);
  call->start({.on_message = [this, weak = std::weak_ptr(call)](const std::string& bytes) {
    launch::Standing other;
    if (!other.ParseFromString(bytes)) return;
    weak.lock()->send(standing_towards(other.address()));
    consider(other, other.address());
  }});
}

}  // namespace lockstep::launcher
