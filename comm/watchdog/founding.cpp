#include <fmt/format.h>

#include <array>
#include <functional>
#include <sstream>

#include <lockstep/base/environment.h>
#include <lockstep/base/error.h>
#include <lockstep/comm/watchdog/addresses.h>
#include <lockstep/comm/watchdog/founding.h>

namespace lockstep::detail::watchdog {
namespace {

/// One rank's side of setting up a watchdog. It keeps to the order of MPI's collectives whatever
/// goes wrong, so that no other rank is left waiting.
class Founding {
 public:
  Founding(const Bootstrap& bootstrap, std::vector<Arrival> arrivals)
      : bootstrap_(bootstrap), rank_(bootstrap.rank()), arrivals_(std::move(arrivals)) {}

  std::optional<Founded> carry_out() {
    const auto size = static_cast<int>(arrivals_.size());
    JobConfig terms{arrivals_[0].nonce, {}, Limits::from_environment(), size};
    attempt([&] { terms.secret = Secret::fresh(); });
    share(terms, 0);

    // The deputy should outlive rank 0's machine.
    const int remote = lowest_rank([&](int other) { return !are_neighbours(other, 0); });
    const int deputy = remote < size ? remote : 1;
    std::string own_addresses;
    attempt([&] { own_addresses = start(terms, rank_ == 0 || rank_ == deputy, remote < size); });
    JobEntry listing{job_name(terms.job), terms.secret};
    std::vector<CoordinatorAddress> posts;
    for (const int coordinator : {0, deputy}) {
      const CoordinatorAddress post = learn_post(coordinator, own_addresses);
      listing.addresses.insert(listing.addresses.end(), post.addresses.begin(),
                               post.addresses.end());
      if (coordinator != rank_) posts.push_back(post);
    }
    if (!all_is_well()) return std::nullopt;
    attempt([&] { watchdog_->connect(posts); });
    if (!all_is_well()) return std::nullopt;

    const int first = lowest_rank([&](int other) { return are_neighbours(other, rank_); });
    return Founded{std::move(watchdog_), listing, rank_, first == rank_};
  }

 private:
  bool are_neighbours(int one, int other) const {
    return arrivals_[one].machine == arrivals_[other].machine;
  }

  /// The number of ranks if there is none.
  int lowest_rank(const std::function<bool(int)>& fits) const {
    int rank = 0;
    while (rank < std::ssize(arrivals_) && !fits(rank)) ++rank;
    return rank;
  }

  template <class T>
  void share(T& value, int root) const {
    bootstrap_.broadcast(std::as_writable_bytes(std::span(&value, 1)), root);
  }

  void attempt(const std::function<void()>& step) {
    try {
      if (!obstacle_) step();
    } catch (const Error& error) {
      obstacle_ = error.what();
    }
  }

  /// A coordinator returns its addresses, with spaces between them.
  std::string start(const JobConfig& terms, bool coordinates, bool spans_machines) {
    const Hosts hosts = coordinates && spans_machines ? hosts_for_other_machines() : Hosts();
    watchdog_ = std::make_unique<Watchdog>(
        terms, rank_, coordinates ? std::optional(hosts.to_listen_on) : std::nullopt);
    std::string addresses;
    for (const std::string& host : hosts.to_call) {
      addresses += fmt::format("{}:{} ", host, watchdog_->port());
    }
    return addresses;
  }

  CoordinatorAddress learn_post(int coordinator, const std::string& own_addresses) {
    std::array<char, 1024> text{};
    own_addresses.copy(text.data(), text.size() - 1);
    share(text, coordinator);
    CoordinatorAddress post{coordinator};
    std::istringstream words(text.data());
    for (std::string address; words >> address;) post.addresses.push_back(address);
    if (!are_neighbours(coordinator, rank_)) attempt([&] { drop_own_addresses(post.addresses); });
    return post;
  }

  bool all_is_well() const {
    const auto size = static_cast<int>(arrivals_.size());
    const std::vector<char> failed = bootstrap_.all_gather_values<char>(obstacle_ ? 1 : 0);
    const int first = lowest_rank([&](int other) { return failed[other] != 0; });
    if (first == rank_) {
      warn(fmt::format("this job runs without a watchdog, since rank {} {}", rank_, *obstacle_));
    }
    return first == size;
  }

  const Bootstrap& bootstrap_;
  int rank_;
  std::vector<Arrival> arrivals_;
  std::unique_ptr<Watchdog> watchdog_;
  std::optional<std::string> obstacle_;
};

}  // namespace

std::optional<Founded> found_job(const Bootstrap& bootstrap, const std::vector<Arrival>& arrivals) {
  return Founding(bootstrap, arrivals).carry_out();
}

}  // namespace lockstep::detail::watchdog
