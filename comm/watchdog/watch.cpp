#include <fmt/format.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <sstream>

#include <lockstep/array/scoped.h>
#include <lockstep/comm/mpi_calls.h>
#include <lockstep/comm/watchdog/addresses.h>
#include <lockstep/comm/watchdog/registry.h>
#include <lockstep/comm/watchdog/verdict.h>
#include <lockstep/comm/watchdog/vitals.h>
#include <lockstep/comm/watchdog/watch.h>
#include <lockstep/comm/watchdog/watchdog.h>

namespace lockstep::detail::watchdog {
namespace {

/// A lone process that ends sooner is spared the cost of gRPC.
constexpr Seconds time_before_watching_alone{1};

struct Kennel {
  Kennel();

  const pid_t process = getpid();
  std::mutex mutex;
  std::vector<std::unique_ptr<Watchdog>> watchdogs;
  std::list<Registration> registrations;
  bool is_closed = false;
};

Kennel& kennel() {
  static Immortal<Kennel> instance;
  return instance.value;
}

void close_kennel(int status, void* /*unused*/) {
  if (getpid() != kennel().process) return;
  report_stage(Stage::parted, fmt::format("has exited with status {}", status));
  const std::scoped_lock lock(kennel().mutex);
  kennel().is_closed = true;
  kennel().registrations.clear();
  for (const auto& watchdog : kennel().watchdogs) watchdog->stop();
  if (status != 0 || !standing_verdict()) return;
  std::fflush(nullptr);
  _exit(EXIT_FAILURE);
}

Kennel::Kennel() {
  // OpenSSL would free its tables at exit, under the feet of a watchdog that still reports.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  on_exit(close_kennel, nullptr);
}

/// Needs the kennel's lock.
void keep(std::unique_ptr<Watchdog> watchdog, const Listing& listing, int rank, bool tidies) {
  watchdog->begin_watching();
  kennel().watchdogs.push_back(std::move(watchdog));
  try {
    if (tidies) list_jobs();
    kennel().registrations.emplace_back(listing, rank);
  } catch (const Error& error) {
    if (tidies) warn(fmt::format("`lockstep status` will not find this job: {}", error.what()));
  }
}

/// What each rank tells all the others first.
struct Arrival {
  std::uint64_t nonce;
  std::uint64_t latest_job;
  std::uint64_t machine;
};

/// One rank's side of setting up a watchdog. It keeps to the order of MPI's collectives whatever
/// goes wrong, so that no other rank is left waiting.
class Founding {
 public:
  Founding(MPI_Comm communicator, int rank, std::vector<Arrival> arrivals)
      : communicator_(communicator), rank_(rank), arrivals_(std::move(arrivals)) {}

  /// The job, or 0.
  std::uint64_t carry_out() {
    const auto size = static_cast<int>(arrivals_.size());
    Terms terms{arrivals_[0].nonce, {}, Limits::from_environment(), size};
    attempt([&] { terms.secret = Secret::fresh(); });
    share(terms, 0);

    // The deputy should outlive rank 0's machine.
    const int remote = lowest_rank([&](int other) { return !are_neighbours(other, 0); });
    const int deputy = remote < size ? remote : 1;
    std::string own_addresses;
    attempt([&] { own_addresses = start(terms, rank_ == 0 || rank_ == deputy, remote < size); });
    Listing listing{job_name(terms.job), terms.secret};
    std::vector<Post> posts;
    for (const int coordinator : {0, deputy}) {
      const Post post = learn_post(coordinator, own_addresses);
      listing.addresses.insert(listing.addresses.end(), post.addresses.begin(),
                               post.addresses.end());
      if (coordinator != rank_) posts.push_back(post);
    }
    if (!all_is_well()) return 0;
    attempt([&] { watchdog_->connect(posts); });
    if (!all_is_well()) return 0;

    const bool tidies =
        rank_ == lowest_rank([&](int other) { return are_neighbours(other, rank_); });
    const std::scoped_lock lock(kennel().mutex);
    keep(std::move(watchdog_), listing, rank_, tidies);
    return terms.job;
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
    check_mpi("MPI_Bcast", MPI_Bcast(&value, sizeof value, MPI_BYTE, root, communicator_));
  }

  void attempt(const std::function<void()>& step) {
    try {
      if (!obstacle_) step();
    } catch (const Error& error) {
      obstacle_ = error.what();
    }
  }

  /// A coordinator returns its addresses, with spaces between them.
  std::string start(const Terms& terms, bool coordinates, bool spans_machines) {
    const Hosts hosts = coordinates && spans_machines ? hosts_for_other_machines() : Hosts();
    watchdog_ = std::make_unique<Watchdog>(
        terms, rank_, coordinates ? std::optional(hosts.to_listen_on) : std::nullopt);
    std::string addresses;
    for (const std::string& host : hosts.to_call) {
      addresses += fmt::format("{}:{} ", host, watchdog_->port());
    }
    return addresses;
  }

  Post learn_post(int coordinator, const std::string& own_addresses) {
    std::array<char, 1024> text{};
    own_addresses.copy(text.data(), text.size() - 1);
    share(text, coordinator);
    Post post{coordinator};
    std::istringstream words(text.data());
    for (std::string address; words >> address;) post.addresses.push_back(address);
    if (!are_neighbours(coordinator, rank_)) attempt([&] { drop_own_addresses(post.addresses); });
    return post;
  }

  bool all_is_well() const {
    const auto size = static_cast<int>(arrivals_.size());
    int first = obstacle_ ? rank_ : size;
    check_mpi("MPI_Allreduce",
              MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, communicator_));
    if (first == rank_) {
      warn(fmt::format("this job runs without a watchdog, since rank {} {}", rank_, *obstacle_));
    }
    return first == size;
  }

  MPI_Comm communicator_;
  int rank_;
  std::vector<Arrival> arrivals_;
  std::unique_ptr<Watchdog> watchdog_;
  std::optional<std::string> obstacle_;
};

std::uint64_t latest_job() {
  const std::scoped_lock lock(kennel().mutex);
  return kennel().watchdogs.empty() ? 0 : kennel().watchdogs.back()->job();
}

void start_lone_watchdog() {
  const std::scoped_lock lock(kennel().mutex);
  if (kennel().is_closed || !kennel().watchdogs.empty()) return;
  try {
    const Terms terms{random_id(), Secret::fresh(), {never, never}};
    auto watchdog = std::make_unique<Watchdog>(terms, 0, loopback);
    const std::string address = fmt::format("{}:{}", loopback, watchdog->port());
    keep(std::move(watchdog), {job_name(terms.job), terms.secret, {address}}, 0, true);
  } catch (const Error& error) {
    warn(fmt::format("`lockstep status` will not find this job: {}", error.what()));
  }
}

}  // namespace

Watch watch_over(MPI_Comm communicator) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &size);
  const Arrival own{random_id(), latest_job(), network_stack_id()};
  if (size == 1) {
    watch_alone();
    return {own.nonce};
  }
  std::vector<Arrival> arrivals(size);
  check_mpi("MPI_Allgather", MPI_Allgather(&own, sizeof own, MPI_BYTE, arrivals.data(), sizeof own,
                                           MPI_BYTE, communicator));
  const std::uint64_t network = arrivals.front().nonce;
  if (own.latest_job != 0 &&
      std::ranges::count(arrivals, own.latest_job, &Arrival::latest_job) == size) {
    return {network, own.latest_job};
  }
  return {network, Founding(communicator, rank, std::move(arrivals)).carry_out()};
}

void watch_alone() {
  kennel();
  start_quiet_thread([] {
    std::this_thread::sleep_for(time_before_watching_alone);
    start_lone_watchdog();
  }).detach();
}

void report_now() {
  if (getpid() != kennel().process) return;
  const std::scoped_lock lock(kennel().mutex);
  for (const auto& watchdog : kennel().watchdogs) watchdog->report_now();
}

void report_stage(Stage stage, const std::string& ending) {
  if (set_stage(stage, ending)) report_now();
}

}  // namespace lockstep::detail::watchdog
