#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include <lockstep/comm/watchdog/rank_state.h>
#include <lockstep/comm/watchdog/start_guard.h>
#include <lockstep/comm/watchdog/verdict.h>
#include <lockstep/comm/watchdog/watchdog.h>
#include <lockstep/comm/watchdog/wording.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds between_censuses{0.5};
/// Whoever is better placed to name the culprit has spoken by then.
constexpr double time_for_a_better_witness = 1;
// However short the limits are, a start that is merely slow gets this long.
constexpr double time_for_other_machines = 10;
constexpr double time_for_a_crowded_machine = 60;

int count_from(const char* variable) {
  return static_cast<int>(environment_number(variable).value_or(0));
}

Failure blame_newcomer(int rank, int pid, Failure::Kind kind, std::string_view what) {
  return {rank, kind,
          fmt::format("rank {} {} (host {}{}, step 0, no collective yet)", rank, what,
                      make_heartbeat(0).host, pid > 0 ? fmt::format(", pid {}", pid) : "")};
}

/// One failure that tells of them all, and blames the first.
Failure join_failures(const std::vector<Failure>& failures) {
  if (failures.empty()) return {.kind = Failure::Kind::stalled};
  std::vector<std::string> sentences(failures.size());
  std::ranges::transform(failures, sentences.begin(), &Failure::text);
  return {failures.front().rank, failures.front().kind, join_sentences(sentences)};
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
    std::map<int, RankProcess> census = scan_ranks();
    std::erase_if(census, [&](const auto& seen) {
      return !members_.empty() && std::ranges::count(members_, seen.first) == 0;
    });
    for (const auto& [rank, seen] : census) {
      if (seen.has_given_verdict) return accept_verdict("the job was given up at start-up");
    }
    examine(find_absences(census, clock.now()), clock.now());
  }
}

bool StartGuard::all_are_here() const { return world_size_ > 0 && local_size_ == world_size_; }

StartGuard::Absences StartGuard::find_absences(const std::map<int, RankProcess>& census,
                                               double now) {
  Absences absences;
  if (std::string text = launcher_.describe_if_frozen(now, limits_.silence); !text.empty()) {
    absences.frozen.push_back({.kind = Failure::Kind::frozen, .text = std::move(text)});
  }
  for (const auto& [rank, seen] : census) {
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
    // Missed only once, it may have come and gone ahead between two censuses.
    if (++history.times_missed < 2) continue;
    (seen.is_in_section ? absences.excused : absences.late)
        .push_back(
            blame_newcomer(rank, seen.pid, Failure::Kind::stalled, "has not joined at start-up"));
  }
  if (!all_are_here() || !rank_ || !census.contains(*rank_)) return absences;
  for (const int rank : members_) {
    if (census.contains(rank) || ++histories_[rank].times_missed < 2) continue;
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
    limit = std::max(limit + time_for_a_better_witness,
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

// The lowest rank may have come much later than this one, and so be far from its own deadline.
void StartGuard::conclude(const Failure& verdict, bool speaks, double now) {
  overdue_since_ = std::min(overdue_since_, now);
  if (!speaks && now - overdue_since_ < time_for_a_better_witness) return;
  mark_of_verdict_ = raise_flag(ProcessFlag::verdict);
  pronounce_verdict(verdict);
}

}  // namespace lockstep::detail::watchdog
