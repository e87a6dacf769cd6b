#include <fmt/format.h>

#include <algorithm>

#include <lockstep/comm/watchdog/failure_detector.h>

namespace lockstep::detail::watchdog {
namespace {

using control::join_sentences;
using control::name_ranks;

constexpr double time_to_confirm_deadlock = 10;
/// Extra time for a rank that waits in a group of another watchdog, which can name the real cause.
constexpr double time_for_another_job = 2;
constexpr double long_ending = 60;

/// Whether it is time for another warning. The time between two doubles.
bool is_due(double seconds, double first, double& warned_at) {
  if (seconds < std::max(first, 2 * warned_at)) return false;
  warned_at = seconds;
  return true;
}

bool is_cycle(const WaitChain& chain) {
  return chain.roots.empty() &&
         std::ranges::none_of(chain.links, [](const Stall* link) { return link->missing.empty(); });
}

}  // namespace

Finding FailureDetector::examine(double now) {
  Finding finding{find_dead(now)};
  if (!finding.verdict) finding.verdict = find_early_leaver();
  if (!finding.verdict) finding.verdict = find_frozen(now);
  if (!finding.verdict) examine_launchers(now, finding);
  if (!finding.verdict) examine_waits(now, finding);
  if (!finding.verdict) examine_ending(now, finding);
  return finding;
}

std::string FailureDetector::say_of(int rank, const std::string& what) const {
  return fmt::format("rank {} {} ({})", rank, what, whereabouts_of(roster_.report_of(rank)));
}

std::string FailureDetector::say_of_silent(int rank, const std::string& what) const {
  const Heartbeat& own = roster_.report_of(rank);
  const Heartbeat& latest =
      std::ranges::max_element(roster_.entries(), {}, &Roster::Entry::heard)->report;
  if (latest.last_collective == own.last_collective) return say_of(rank, what);
  return fmt::format("rank {} {} ({}, as last reported; the job has since reached step {} and {})",
                     rank, what, whereabouts_of(own), latest.step, latest.last_collective);
}

// Only the first rank to die is named, since its death may have killed the others.
std::optional<Failure> FailureDetector::find_dead(double now) const {
  const Roster::Entry* first = nullptr;
  for (const Roster::Entry& entry : roster_.entries()) {
    if (!entry.hung_up || entry.report.stage >= Stage::parted) continue;
    if (first == nullptr || entry.hung_up < first->hung_up) first = &entry;
  }
  if (first == nullptr || now - *first->hung_up < time_to_confirm_death) return std::nullopt;
  const Heartbeat& dead = first->report;
  // A rank may have died of the uncaught GroupError that a peer caused by leaving.
  if (const Heartbeat* peer = missed_by(dead)) return blame_for_leaving(*peer, dead);
  return Failure{dead.rank, Failure::Kind::died, say_of_silent(dead.rank, "has died")};
}

std::optional<Failure> FailureDetector::find_early_leaver() const {
  std::optional<Failure> verdict;
  for (const Roster::Entry& victim : roster_.entries()) {
    const Heartbeat* peer = missed_by(victim.report);
    if (peer == nullptr || peer->stage == Stage::running) continue;
    verdict = blame_for_leaving(*peer, victim.report);
    if (peer->missed.process == 0) return verdict;  // Otherwise it is a victim too.
  }
  return verdict;
}

const Heartbeat* FailureDetector::missed_by(const Heartbeat& victim) const {
  if (victim.missed.process == 0) return nullptr;
  for (const Roster::Entry& entry : roster_.entries()) {
    // A rank that made more collectives after it left that group did so on purpose. A smaller count
    // only means that its last heartbeat was sent before it left.
    const control::ProgressStamp seen = entry.report.now;
    if (seen.process == victim.missed.process && seen.collectives <= victim.missed.collectives) {
      return &entry.report;
    }
  }
  return nullptr;
}

Failure FailureDetector::blame_for_leaving(const Heartbeat& peer, const Heartbeat& victim) const {
  const std::string deed = peer.stage == Stage::running ? "has left its group" : peer.ending;
  return {peer.rank, Failure::Kind::left,
          say_of(peer.rank, fmt::format("{}, but is still needed in {}", deed, victim.missed_in))};
}

std::optional<Failure> FailureDetector::find_frozen(double now) const {
  Failure failure{.kind = Failure::Kind::frozen};
  std::vector<std::string> sentences;
  for (const Roster::Entry& entry : roster_.entries()) {
    if (entry.report.number == 0) continue;  // The rank's relays are still connecting.
    // It may have run for up to one period after its last heartbeat.
    if (entry.hung_up || now - entry.heard < limits_.silence + limits_.heartbeat_period()) continue;
    if (sentences.empty()) failure.rank = entry.report.rank;
    sentences.push_back(say_of_silent(
        entry.report.rank,
        fmt::format("is frozen or cut off, with no sign of life for {} s", limits_.silence)));
  }
  if (sentences.empty()) return std::nullopt;
  failure.text = join_sentences(sentences) + ". LOCKSTEP_HEARTBEAT_TIMEOUT sets the limit";
  return failure;
}

// Ranks need their launcher only to pass on what they print, and to finalize MPI. Until they wait
// for it, ending the job would only lose work.
void FailureDetector::examine_launchers(double now, Finding& finding) {
  const std::vector<Roster::Entry>& entries = roster_.entries();
  const auto below_frozen = std::ranges::find_if(
      entries, [](const Roster::Entry& entry) { return !entry.report.frozen_launcher.empty(); });
  if (below_frozen == entries.end()) {
    has_warned_of_launcher_ = false;
    return;
  }
  const std::string& sentence = below_frozen->report.frozen_launcher;
  const bool all_finalize = std::ranges::all_of(
      entries, [](const Roster::Entry& entry) { return entry.report.stage == Stage::finalizing; });
  const std::vector<Stall> all = roster_.stalls(now);
  const bool holds_up_a_collective = std::ranges::any_of(all, [&](const Stall& stall) {
    return stall.seconds >= limits_.silence &&
           std::ranges::any_of(follow(stall, all).roots, [&](const auto& root) {
             const Heartbeat& late = roster_.report_of(root.first);
             return !late.frozen_launcher.empty() && late.section.empty();
           });
  });
  if (all_finalize || holds_up_a_collective) {
    finding.verdict = {.kind = Failure::Kind::frozen,
                       .text = sentence + ". LOCKSTEP_HEARTBEAT_TIMEOUT sets the limit"};
  } else if (!std::exchange(has_warned_of_launcher_, true)) {
    finding.warnings.push_back(sentence + ". The job goes on, but cannot end in order without it");
  }
}

void FailureDetector::examine_waits(double now, Finding& finding) {
  const std::vector<Stall> all = roster_.stalls(now);
  auto earlier = std::exchange(histories_, {});
  for (const Stall& stall : all) {
    StallHistory& record = histories_[stall.key] = earlier[stall.key];
    const WaitChain chain = follow(stall, all);
    const bool is_excused =
        !chain.roots.empty() && std::ranges::all_of(chain.roots, [&](const auto& root) {
          return !roster_.report_of(root.first).section.empty();
        });
    if (is_excused) record.excused = now;

    const double limit = limit_for(chain);
    if (std::min(stall.seconds, now - record.excused) >= limit) {
      Failure& verdict = finding.verdict.emplace(describe(chain, now));
      verdict.text = fmt::format("waited {} s: {}", limit, verdict.text);
      if (limit >= limits_.wait) verdict.text += ". LOCKSTEP_TIMEOUT sets the limit";
      return;
    }
    if (is_due(stall.seconds, limits_.long_wait(), record.warned_at)) {
      finding.warnings.push_back(fmt::format("still waiting after {:.0f} s: {}", stall.seconds,
                                             describe(chain, now).text));
    }
  }
}

double FailureDetector::limit_for(const WaitChain& chain) const {
  const auto is_stuck = [&](int rank) { return roster_.report_of(rank).is_stuck; };
  const bool is_deadlock =
      is_cycle(chain) && std::ranges::all_of(chain.links, [&](const Stall* link) {
        return std::ranges::all_of(link->missing, is_stuck);
      });
  if (is_deadlock && limits_.wait != never) return std::min(limits_.wait, time_to_confirm_deadlock);
  const bool leads_elsewhere = std::ranges::any_of(chain.roots, [&](const auto& root) {
    return roster_.report_of(root.first).waits_in_another_job;
  });
  return limits_.wait + (leads_elsewhere ? time_for_another_job : 0);
}

Failure FailureDetector::describe(const WaitChain& chain, double now) const {
  constexpr auto kind = Failure::Kind::stalled;
  int first_named = Failure::no_rank;
  std::vector<std::string> sentences;
  // A rank in a section is named only if there is no other.
  for (const bool in_section : {false, true}) {
    for (const auto& [rank, link] : chain.roots) {
      if (roster_.report_of(rank).section.empty() == in_section) continue;
      const char* state = roster_.is_silent(rank, now) ? "is silent and" : "is alive but";
      const char* lapse = link->all_have_entered ? "does not do its part in" : "has not joined";
      if (sentences.empty()) first_named = rank;
      sentences.push_back(say_of(rank, fmt::format("{} {} {}", state, lapse, link->call)));
    }
    if (!sentences.empty()) return {first_named, kind, join_sentences(sentences)};
  }
  // The side with the fewest ranks is the likeliest to be wrong, so it comes first.
  std::vector<const Stall*> sides = chain.links;
  std::ranges::sort(sides, {}, [](const Stall* side) { return side->waiting.size(); });
  for (const Stall* link : sides) {
    if (link->missing.empty()) {
      return {link->waiting.front(), kind,
              fmt::format("all ranks have joined {}, but its data does not reach {}", link->call,
                          name_ranks(link->waiting))};
    }
    sentences.push_back(
        say_of(link->waiting.front(),
               fmt::format("waits for {} in {}", name_ranks(link->missing), link->call)));
  }
  return {sides.front()->waiting.front(), kind,
          "the ranks disagree on the order of collectives in different groups: " +
              join_sentences(sentences)};
}

void FailureDetector::examine_ending(double now, Finding& finding) {
  std::vector<int> running;
  std::vector<int> finalizing;
  double first_ended = now;
  double last_ended = 0;
  for (const Roster::Entry& entry : roster_.entries()) {
    if (entry.report.stage == Stage::running) {
      running.push_back(entry.report.rank);
    } else if (!entry.hung_up) {
      if (entry.report.stage != Stage::parted) finalizing.push_back(entry.report.rank);
      first_ended = std::min(first_ended, entry.stage_began);
      last_ended = std::max(last_ended, entry.stage_began);
    }
  }
  if (!running.empty() && is_due(now - first_ended, long_ending, warned_of_ending_at_)) {
    finding.warnings.push_back(fmt::format("other ranks ended {:.0f} s ago, and {}",
                                           now - first_ended,
                                           say_of(running.front(), "is still running")));
  }
  if (running.empty() && !finalizing.empty() && now - last_ended >= limits_.wait) {
    const auto silent =
        std::ranges::find_if(finalizing, [&](int rank) { return roster_.is_silent(rank, now); });
    const int rank = silent != finalizing.end() ? *silent : finalizing.front();
    const bool is_in_mpi = roster_.report_of(rank).stage == Stage::finalizing;
    finding.verdict = {
        rank, Failure::Kind::stalled,
        fmt::format("waited {} s: {}. LOCKSTEP_TIMEOUT sets the limit", limits_.wait,
                    say_of(rank, is_in_mpi ? "is still in MPI_Finalize"
                                           : "still waits for a rank that has gone"))};
  }
}

}  // namespace lockstep::detail::watchdog
