#include <fmt/format.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>

#include <lockstep/base/scoped.h>
#include <lockstep/comm/watchdog/addresses.h>
#include <lockstep/comm/watchdog/founding.h>
#include <lockstep/comm/watchdog/rank_state.h>
#include <lockstep/comm/watchdog/verdict.h>
#include <lockstep/comm/watchdog/watch.h>

namespace lockstep::detail::watchdog {
namespace {

/// A lone process that ends sooner is spared the cost of gRPC.
constexpr Seconds time_before_watching_alone{1};

struct Registry {
  Registry();

  const pid_t process = getpid();
  std::mutex mutex;
  std::vector<std::unique_ptr<Watchdog>> watchdogs;
  std::list<Registration> registrations;
  bool is_closed = false;
};

Registry& kennel() {
  static Immortal<Registry> instance;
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

Registry::Registry() {
  // OpenSSL would free its tables at exit, under the feet of a watchdog that still reports.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  on_exit(close_kennel, nullptr);
}

void warn_of_no_status(const Error& error) {
  warn(fmt::format("`lockstep status` will not find this job: {}", error.what()));
}

/// Needs the kennel's lock.
void keep(Founded founded) {
  founded.watchdog->begin_watching();
  kennel().watchdogs.push_back(std::move(founded.watchdog));
  try {
    if (founded.is_first_on_machine) list_jobs();  // Which clears away those that were killed.
    kennel().registrations.emplace_back(founded.listing, founded.rank);
  } catch (const Error& error) {
    if (founded.is_first_on_machine) warn_of_no_status(error);
  }
}

std::uint64_t latest_job() {
  const std::scoped_lock lock(kennel().mutex);
  return kennel().watchdogs.empty() ? 0 : kennel().watchdogs.back()->job();
}

void start_lone_watchdog() {
  const std::scoped_lock lock(kennel().mutex);
  if (kennel().is_closed || !kennel().watchdogs.empty()) return;
  try {
    const JobConfig terms{random_id(), Secret::fresh(), {never, never}};
    auto watchdog = std::make_unique<Watchdog>(terms, 0, loopback);
    const std::string address = fmt::format("{}:{}", loopback, watchdog->port());
    keep({std::move(watchdog), {job_name(terms.job), terms.secret, {address}}});
  } catch (const Error& error) {
    warn_of_no_status(error);
  }
}

}  // namespace

Watch watch_over(const Bootstrap& bootstrap) {
  const int size = bootstrap.size();
  const Arrival own{random_id(), latest_job(), network_stack_id()};
  if (size == 1) {
    watch_alone();
    return {own.nonce};
  }
  const std::vector<Arrival> arrivals = bootstrap.all_gather_values(own);
  const std::uint64_t network = arrivals.front().nonce;
  if (own.latest_job != 0 &&
      std::ranges::count(arrivals, own.latest_job, &Arrival::latest_job) == size) {
    return {network, own.latest_job};
  }
  std::optional<Founded> founded = found_job(bootstrap, arrivals);
  if (!founded) return {network};
  const Watch watch{network, founded->watchdog->job()};
  const std::scoped_lock lock(kennel().mutex);
  keep(std::move(*founded));
  return watch;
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
