#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/comm/watchdog/start_guard.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds between_scans{0.5};
/// A rank that knows less waits this much longer, so that one which can name the culprit is first.
constexpr double time_for_a_better_verdict = 1;
// However short the limits are, a start that is merely slow gets this long.
constexpr double time_for_other_machines = 10;
constexpr double time_for_a_crowded_machine = 60;

int count_from(const char* of_open_mpi, const char* of_mpich) {
  return static_cast<int>(
      environment_number(of_open_mpi).value_or(environment_number(of_mpich).value_or(0)));
}

/// A scan reads the files of every rank of the machine. Where there are many, the first rank scans
/// less often, and the others, which only stand in for it, less often still.
int ticks_between_scans(int local_size) {
  constexpr int few = 16;
  return local_size <= few ? 1 : (local_size / few) * (1 + launcher_local_rank());
}

Failure blame_newcomer(int rank, int pid, Failure::Kind kind, std::string_view what) {
  return {rank, kind,
          fmt::format("rank {} {} (host {}{}, step 0, no collective yet)", rank, what,
                      control::host_name(), pid > 0 ? fmt::format(", pid {}", pid) : "")};
}

/// Joins the texts into one Failure, which blames the first one's rank.
Failure join_failures(const std::vector<Failure>& failures) {
  if (failures.empty()) return {.kind = Failure::Kind::stalled};
  std::vector<std::string> sentences(failures.size());
  std::ranges::transform(failures, sentences.begin(), &Failure::text);
  return {failures.front().rank, failures.front().kind, control::join_sentences(sentences)};
}

}  // namespace

StartGuard::StartGuard(std::vector<int> members)
    : world_size_(count_from("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")),
      local_size_(count_from("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")),
      members_(std::move(members)) {
  if (members_.empty()) {
    members_.resize(world_size_);
    std::iota(members_.begin(), members_.end(), 0);
  }
  thread_ = control::start_quiet_thread([this] { keep_watch(over_.get_future()); });
}

StartGuard::~StartGuard() {
  over_.set_value();
  thread_.join();
}

void StartGuard::keep_watch(const std::future<void>& over) {
  control::AwakeClock clock(between_scans);
  const int ticks_for_a_scan = ticks_between_scans(local_size_);
  for (int tick = 1; over.wait_for(between_scans) == std::future_status::timeout; ++tick) {
    if (standing_verdict()) return;
    clock.advance();
    if (tick % ticks_for_a_scan != 0) continue;
    std::map<int, RankProcess> processes = scan_ranks();
    std::erase_if(processes, [&](const auto& seen) {
      return !members_.empty() && std::ranges::count(members_, seen.first) == 0;
    });
    for (const auto& [rank, seen] : processes) {
      if (!seen.has_given_verdict) continue;
      return accept_verdict(
          {.kind = Failure::Kind::stalled, .text = "the job was given up at start-up"});
    }
    const double now = clock.now().count();
    examine(find_absences(processes, now), now);
  }
}

bool StartGuard::all_are_here() const { return world_size_ > 0 && local_size_ == world_size_; }

StartGuard::Absences StartGuard::find_absences(const std::map<int, RankProcess>& processes,
                                               double now) {
  Absences absences;
  if (std::string text = launcher_.describe_if_frozen(Seconds(now), Seconds(limits_.silence));
      !text.empty()) {
    absences.frozen.push_back({.kind = Failure::Kind::frozen, .text = std::move(text)});
  }
  for (const auto& [rank, seen] : processes) {
    History& history = histories_[rank];
    if (!seen.is_stopped) history.last_ran = now;
    if (now - history.last_ran > limits_.silence) {
      absences.frozen.push_back(
          blame_newcomer(rank, seen.pid, Failure::Kind::frozen, "is frozen at start-up"));
    }
    if (seen.is_starting && !seen.is_stopped && rank < rank_) absences.speaks = false;
    history.has_arrived |= seen.is_starting;
    const bool is_on_its_way = seen.is_loading && now < time_for_a_crowded_machine;
    if (is_on_its_way || (history.has_arrived && !seen.is_stopped)) continue;
    // A rank that is missed only once may have joined and moved on between two scans.
    if (++history.times_missed < 2) continue;
    (seen.is_in_section ? absences.excused : absences.late)
        .push_back(
            blame_newcomer(rank, seen.pid, Failure::Kind::stalled, "has not joined at start-up"));
  }
  if (!all_are_here() || !rank_ || !processes.contains(*rank_)) return absences;
  for (const int rank : members_) {
    if (processes.contains(rank) || ++histories_[rank].times_missed < 2) continue;
    absences.late.push_back(
        blame_newcomer(rank, 0, Failure::Kind::left, "has ended before start-up"));
  }
  return absences;
}

void StartGuard::examine(const Absences& absences, double now) {
  if (!absences.frozen.empty()) {
    Failure verdict = join_failures(absences.frozen);
    verdict.text += ". LOCKSTEP_HEARTBEAT_TIMEOUT sets the limit";
    return conclude(verdict, absences.speaks, now);
  }
  if (absences.late.empty() && !absences.excused.empty()) excused_ = now;
  const std::vector<Failure>& missing = absences.late.empty() ? absences.excused : absences.late;
  Failure cause = join_failures(missing);
  double limit = limits_.wait;
  if (missing.empty()) {
    cause.text = all_are_here()
                     ? "all ranks are there, but MPI has not finished starting"
                     : "a rank on another machine has not joined at start-up, or is out of reach";
    limit = std::max(limit + time_for_a_better_verdict,
                     all_are_here() ? time_for_a_crowded_machine : time_for_other_machines);
  }
  if (now - excused_ >= limit) {
    cause.text = fmt::format("waited {} s: {}. LOCKSTEP_TIMEOUT sets the limit", limit, cause.text);
    conclude(cause, absences.speaks, now);
  } else if (now >= next_warning_ && (!missing.empty() || now >= time_for_other_machines)) {
    next_warning_ = 2 * now;
    if (absences.speaks) warn(fmt::format("still waiting after {:.0f} s: {}", now, cause.text));
  }
}

// A higher rank gives the verdict after a short delay, since the lowest may have arrived much later
// and be far from its own deadline.
void StartGuard::conclude(const Failure& verdict, bool speaks, double now) {
  overdue_since_ = std::min(overdue_since_, now);
  if (!speaks && now - overdue_since_ < time_for_a_better_verdict) return;
  verdict_flag_ = raise_flag(ProcessFlag::verdict);
  pronounce_verdict(verdict);
}

}  // namespace lockstep::detail::watchdog
