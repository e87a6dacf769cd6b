#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include <lockstep/comm/watchdog/start_guard.h>
#include <lockstep/comm/watchdog/verdict.h>
#include <lockstep/comm/watchdog/vitals.h>
#include <lockstep/comm/watchdog/watchdog.h>
#include <lockstep/comm/watchdog/wording.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds between_censuses{0.5};
/// Whoever is better placed to name the culprit has spoken by then.
constexpr double time_for_a_better_witness = 1;
/// However short the limits are, MPI gets this long to start when no rank is seen to be missing.
constexpr double time_for_mpi_to_start = 10;

int count_from(const char* variable) {
  return static_cast<int>(environment_number(variable).value_or(0));
}

std::string say_of_newcomer(int rank, int pid, std::string_view what) {
  return fmt::format("rank {} {} (host {}{}, step 0, no collective yet)", rank, what,
                     take_report(0).host, pid > 0 ? fmt::format(", pid {}", pid) : "");
}

}  // namespace

StartGuard::StartGuard(std::vector<int> members)
    : world_size_(count_from("OMPI_COMM_WORLD_SIZE")),
      local_size_(count_from("OMPI_COMM_WORLD_LOCAL_SIZE")),
      members_(std::move(members)) {
  if (members_.empty()) {
    members_.resize(world_size_);
    std::iota(members_.begin(), members_.end(), 0);
  }
  thread_ = start_quiet_thread([this] { keep_watch(over_.get_future()); });
}

StartGuard::~StartGuard() {
  over_.set_value();
  thread_.join();
}

void StartGuard::keep_watch(const std::future<void>& over) {
  AwakeClock clock(between_censuses.count());
  while (over.wait_for(between_censuses) == std::future_status::timeout && !standing_verdict()) {
    clock.advance();
    examine(clock.now());
  }
}

bool StartGuard::all_are_here() const { return world_size_ > 0 && local_size_ == world_size_; }

void StartGuard::examine(double now) {
  std::map<int, Sighting> census = take_census();
  if (!members_.empty()) {
    std::erase_if(census,
                  [&](const auto& seen) { return std::ranges::count(members_, seen.first) == 0; });
  }
  std::vector<std::string> frozen;
  std::vector<std::string> late;
  std::vector<std::string> excused;
  std::optional<int> speaker;
  for (const auto& [rank, seen] : census) {
    if (!seen.is_stopped) last_seen_running_[rank] = now;
    if (now - last_seen_running_[rank] > limits_.silence) {
      frozen.push_back(say_of_newcomer(rank, seen.pid, "is frozen at start-up"));
    }
    if (seen.is_starting && !seen.is_stopped) {
      speaker = speaker.value_or(rank);
    } else if (!seen.is_loading || now >= time_for_mpi_to_start) {
      (seen.is_in_section ? excused : late)
          .push_back(say_of_newcomer(rank, seen.pid, "has not joined at start-up"));
    }
  }
  for (const int rank : all_are_here() && speaker ? members_ : std::vector<int>()) {
    if (!census.contains(rank))
      late.push_back(say_of_newcomer(rank, 0, "has ended before start-up"));
  }
  if (late.empty() && !excused.empty()) excused_ = now;

  const bool speaks = !speaker || speaker == rank_;
  const auto end_with = speaks ? pronounce_verdict : accept_verdict;
  if (!frozen.empty()) {
    return end_with(join_sentences(frozen) + ". LOCKSTEP_HEARTBEAT_TIMEOUT sets the limit");
  }
  const std::vector<std::string>& missing = late.empty() ? excused : late;
  const std::string cause =
      !missing.empty() ? join_sentences(missing)
      : all_are_here() ? "all ranks are there, but MPI has not finished starting"
                       : "a rank on another machine has not joined at start-up, or is out of reach";
  const double limit =
      missing.empty() ? std::max(limits_.wait + time_for_a_better_witness, time_for_mpi_to_start)
                      : limits_.wait;
  if (now - excused_ >= limit) {
    end_with(fmt::format("waited {} s: {}. LOCKSTEP_TIMEOUT sets the limit", limit, cause));
  } else if (now >= next_warning_ && (!missing.empty() || now >= time_for_mpi_to_start)) {
    next_warning_ = 2 * now;
    if (speaks) warn(fmt::format("still waiting after {:.0f} s: {}", now, cause));
  }
}

}  // namespace lockstep::detail::watchdog
