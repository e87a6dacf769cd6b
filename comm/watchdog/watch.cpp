// Setting up a watchdog. The ranks all-gather which machine each is on. Rank 0 broadcasts the job's
// secret and timeouts. The two coordinators, rank 0 and a standby, start to listen and broadcast
// their addresses, and the relays connect to both. Other ranks connect to their relays. Host names
// play no part: they may resolve to loopback, or be the same on all machines.

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/base/limits.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/comm/control/registry.h>
#include <lockstep/comm/watchdog/watch.h>
#include <lockstep/comm/watchdog/watchdog.h>

namespace lockstep::detail::watchdog {
namespace {

/// A lone process that ends sooner is spared the cost of starting gRPC.
constexpr Seconds time_before_watching_alone{1};
constexpr std::size_t most_hosts = 16;

template <class T>
std::vector<T> all_gather_values(const Bootstrap& bootstrap, const T& own) {
  std::vector<T> all(bootstrap.size());
  bootstrap.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

template <class T>
void broadcast_value(const Bootstrap& bootstrap, T& value, int root) {
  bootstrap.broadcast(std::as_writable_bytes(std::span(&value, 1)), root);
}

/// What each rank tells all the others first.
struct Hello {
  std::uint64_t nonce;
  std::uint64_t latest_job;
  std::uint64_t machine;
};

/// Equal for exactly those processes that share a loopback interface.
std::uint64_t network_stack_id() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  struct stat name_space{};
  stat("/proc/self/ns/net", &name_space);
  return std::hash<std::string>()(boot + std::to_string(name_space.st_ino));
}

struct Hosts {
  std::string to_listen_on = control::loopback_address;
  std::vector<std::string> to_call = {control::loopback_address};
};

/// For a job that spans machines: every interface, or the one that LOCKSTEP_INTERFACE names.
Hosts hosts_for_other_machines() {
  const std::optional<std::string> interface = environment_text("LOCKSTEP_INTERFACE");
  std::vector<std::string> hosts;
  for (const control::InterfaceAddress& own : control::interface_addresses()) {
    const bool is_wanted = interface ? own.interface == *interface : !own.is_loopback;
    if (is_wanted && !own.is_link_local && hosts.size() < most_hosts) hosts.push_back(own.address);
  }
  if (!interface) return {"::", hosts};  // gRPC takes "::" for IPv4 too, even with no IPv6.
  if (hosts.empty()) fail("has no address on LOCKSTEP_INTERFACE '{}'", *interface);
  return {hosts.front(), {hosts.front()}};
}

/// A watchdog that has been set up, with what `lockstep status` needs to find it.
struct NewWatchdog {
  std::unique_ptr<Watchdog> watchdog;
  control::JobEntry entry;
  int rank = 0;
  bool is_first_on_machine = true;
  bool has_all_ranks = true;
};

/// One rank's side of setting up a watchdog. It makes the same collectives whatever goes wrong, so
/// that no other rank is left waiting.
class Setup {
 public:
  Setup(const Bootstrap& bootstrap, std::vector<Hello> hellos)
      : bootstrap_(bootstrap), rank_(bootstrap.rank()), hellos_(std::move(hellos)) {}

  /// If any rank fails, the lowest such rank warns, and all get nothing.
  std::optional<NewWatchdog> run() {
    const int size = bootstrap_.size();
    JobConfig config{hellos_[0].nonce, {}, Limits::from_environment(), size};
    attempt([&] {
      if (rank_ != 0) return;
      config.secret = control::Secret::fresh();
      config.local_key = control::Secret::fresh();
    });
    broadcast_value(bootstrap_, config, 0);

    // The standby should outlive rank 0's machine.
    const int remote = lowest_rank([&](int other) { return !share_a_machine(other, 0); });
    const int standby = remote < size ? remote : 1;
    Listener own;
    std::vector<int> relays;
    int on_machine = 0;
    for (int other = 0; other < size; ++other) {
      if (share_a_machine(other, rank_) && ++on_machine <= 2) relays.push_back(other);
    }
    Role role{.relays = rank_ <= relays.back()};
    if (role.relays) role.ranks_to_relay = on_machine - static_cast<int>(relays.size());
    attempt([&] { own = start(config, role, rank_ == 0 || rank_ == standby, remote < size); });
    control::JobEntry entry{control::job_name(config.job), config.secret};
    std::vector<CoordinatorAddress> others;
    for (const int coordinator : {0, standby}) {
      const CoordinatorAddress found = learn_addresses(coordinator, own);
      entry.addresses.insert(entry.addresses.end(), found.addresses.begin(), found.addresses.end());
      if (coordinator != rank_) others.push_back(found);
    }
    constexpr const char* no_watchdog = "this job runs without a watchdog";
    if (!all_have_succeeded(no_watchdog)) return std::nullopt;
    attempt([&] {
      if (!role.relays) watchdog_->connect_to_relays(relays);
    });
    if (!all_have_succeeded(no_watchdog)) return std::nullopt;
    attempt([&] {
      if (role.relays) require_reached(watchdog_->connect_to_coordinators(others));
    });
    const bool has_all_ranks = all_have_succeeded("the watchdog keeps trying to connect");
    return NewWatchdog{std::move(watchdog_), entry, rank_, relays.front() == rank_, has_all_ranks};
  }

 private:
  /// Where a coordinator listens, in a form that can be broadcast.
  struct Listener {
    int port = 0;
    std::array<char, 1024> hosts{};  ///< Separated by spaces.
  };

  bool share_a_machine(int one, int other) const {
    return hellos_[one].machine == hellos_[other].machine;
  }

  /// The lowest rank that fits, or else the number of ranks.
  int lowest_rank(const std::function<bool(int)>& fits) const {
    int rank = 0;
    while (rank < bootstrap_.size() && !fits(rank)) ++rank;
    return rank;
  }

  void attempt(const std::function<void()>& step) {
    try {
      if (!problem_) step();
    } catch (const Error& error) {
      problem_ = error.what();
    }
  }

  static void require_reached(const std::vector<CoordinatorAddress>& unreached) {
    if (unreached.empty()) return;
    const auto& [rank, addresses] = unreached.front();
    fail("cannot reach rank {} at {}", rank,
         addresses.empty() ? "any address" : fmt::format("{}", fmt::join(addresses, " or ")));
  }

  Listener start(const JobConfig& config, Role role, bool coordinates, bool spans_machines) {
    std::set<std::uint64_t> machines;
    for (const Hello& hello : hellos_) machines.insert(hello.machine);
    allow_descriptors(role.ranks_to_relay + (coordinates ? 2 * machines.size() : 0));
    if (!coordinates) {
      watchdog_ = std::make_unique<Watchdog>(config, rank_, role);
      return {};
    }
    const Hosts hosts = spans_machines ? hosts_for_other_machines() : Hosts();
    role.address = control::with_port(hosts.to_listen_on, 0);
    watchdog_ = std::make_unique<Watchdog>(config, rank_, role);
    Listener own{watchdog_->port()};
    fmt::format_to_n(own.hosts.data(), own.hosts.size() - 1, "{}", fmt::join(hosts.to_call, " "));
    return own;
  }

  CoordinatorAddress learn_addresses(int coordinator, Listener listener) {
    broadcast_value(bootstrap_, listener, coordinator);
    CoordinatorAddress found{coordinator};
    attempt([&] {
      std::istringstream hosts(listener.hosts.data());
      for (std::string host; hosts >> host;) {
        // Machines may have an address in common, such as that of a container bridge.
        if (!share_a_machine(coordinator, rank_) && control::is_own(host)) continue;
        found.addresses.push_back(control::with_port(host, listener.port));
      }
    });
    return found;
  }

  bool all_have_succeeded(const char* consequence) const {
    const std::vector<char> failed = all_gather_values<char>(bootstrap_, problem_ ? 1 : 0);
    const int first = lowest_rank([&](int other) { return failed[other] != 0; });
    if (first == rank_) {
      warn(fmt::format("{}, since rank {} {}", consequence, rank_, *problem_));
    }
    return first == bootstrap_.size();
  }

  const Bootstrap& bootstrap_;
  int rank_;
  std::vector<Hello> hellos_;
  std::unique_ptr<Watchdog> watchdog_;
  std::optional<std::string> problem_;
};

struct Watchdogs {
  Watchdogs();

  const pid_t process = getpid();
  std::mutex mutex;
  std::vector<std::unique_ptr<Watchdog>> all;
  std::list<control::Registration> registrations;
  bool is_closed = false;
  std::atomic<bool> has_all_ranks = false;  ///< Whether the latest watchdog reached all ranks.
};

Watchdogs& watchdogs() {
  static Immortal<Watchdogs> instance;
  return instance.value;
}

void stop_watchdogs(int status, void* /*unused*/) {
  if (getpid() != watchdogs().process) return;
  report_stage(Stage::parted, fmt::format("has exited with status {}", status));
  std::unique_lock lock(watchdogs().mutex);
  watchdogs().is_closed = true;
  watchdogs().registrations.clear();
  for (const auto& watchdog : watchdogs().all) watchdog->stop();
  lock.unlock();
  apply_verdict_at_exit(status);
}

Watchdogs::Watchdogs() {
  control::keep_openssl_alive_at_exit();
  on_exit(stop_watchdogs, nullptr);
}

void warn_of_no_status(const Error& error) {
  warn(fmt::format("`lockstep status` will not find this job: {}", error.what()));
}

/// The caller holds the mutex of watchdogs().
void keep(NewWatchdog made) {
  made.watchdog->begin_watching();
  watchdogs().all.push_back(std::move(made.watchdog));
  try {
    if (made.is_first_on_machine) control::list_jobs();  // That removes the files of killed jobs.
    watchdogs().registrations.emplace_back(made.entry, made.rank);
  } catch (const Error& error) {
    if (made.is_first_on_machine) warn_of_no_status(error);
  }
}

std::uint64_t latest_job() {
  const std::scoped_lock lock(watchdogs().mutex);
  return watchdogs().all.empty() ? 0 : watchdogs().all.back()->job();
}

void start_lone_watchdog() {
  const std::scoped_lock lock(watchdogs().mutex);
  if (watchdogs().is_closed || !watchdogs().all.empty()) return;
  try {
    const JobConfig config{random_id(), control::Secret::fresh(), {never, never}};
    auto watchdog = std::make_unique<Watchdog>(
        config, 0, Role{true, 0, control::with_port(control::loopback_address, 0)});
    const std::string address = control::with_port(control::loopback_address, watchdog->port());
    keep({std::move(watchdog), {control::job_name(config.job), config.secret, {address}}});
  } catch (const Error& error) {
    warn_of_no_status(error);
  }
}

}  // namespace

Watch watch_over(const Bootstrap& bootstrap) {
  const int size = bootstrap.size();
  const Hello own{random_id(), latest_job(), network_stack_id()};
  if (size == 1) {
    watch_alone();
    return {own.nonce};
  }
  const std::vector<Hello> hellos = all_gather_values(bootstrap, own);
  const std::uint64_t network = hellos.front().nonce;
  if (own.latest_job != 0 &&
      std::ranges::count(hellos, own.latest_job, &Hello::latest_job) == size) {
    return {network, own.latest_job, watchdogs().has_all_ranks};
  }
  std::optional<NewWatchdog> made = Setup(bootstrap, hellos).run();
  if (!made) return {network};
  const Watch watch{network, made->watchdog->job(), made->has_all_ranks};
  watchdogs().has_all_ranks = made->has_all_ranks;
  const std::scoped_lock lock(watchdogs().mutex);
  keep(std::move(*made));
  return watch;
}

void watch_alone() {
  watchdogs();
  control::start_quiet_thread([] {
    std::this_thread::sleep_for(time_before_watching_alone);
    start_lone_watchdog();
  }).detach();
}

void report_now() {
  if (getpid() != watchdogs().process) return;
  const std::scoped_lock lock(watchdogs().mutex);
  for (const auto& watchdog : watchdogs().all) watchdog->report_now();
}

void report_stage(Stage stage, const std::string& ending) {
  if (set_stage(stage, ending)) report_now();
}

}  // namespace lockstep::detail::watchdog
