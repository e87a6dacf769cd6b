#include <algorithm>
#include <set>

#include <lockstep/comm/watchdog/roster.h>

namespace lockstep::detail::watchdog {
namespace {

/// The straggler is the rank that waits least, since the others wait for it. -1 if none stands out.
int find_straggler(const std::vector<control::RankStatus>& ranks) {
  constexpr double clear_difference = 0.02;
  const auto share = [](const control::RankStatus& rank) { return rank.report.waiting_share; };
  const auto [least, most] = std::ranges::minmax_element(ranks, {}, share);
  return share(*most) - share(*least) > clear_difference ? least->report.rank : -1;
}

}  // namespace

Roster::Roster(int size, double heartbeat_period) : entries_(size), period_(heartbeat_period) {
  for (int rank = 0; rank < size; ++rank) entries_[rank].report.rank = rank;
}

void Roster::lose_sight_of(int rank, double now) {
  Entry& entry = entries_.at(rank);
  if (entry.hung_up) return;
  entry.hung_up = now;
  entry.report.stage = std::max(entry.report.stage, Stage::parted);
}

void Roster::record(Heartbeat report, double now) {
  Entry& entry = entries_.at(report.rank);
  const auto known = std::exchange(entry.waits_began, {});
  for (const control::WaitReport& wait : report.waits) {
    const auto found = known.find({wait.group, wait.serial});
    // The rank's own clock runs on through a pause, so it is trusted for one period only.
    entry.waits_began[{wait.group, wait.serial}] =
        found != known.end() ? found->second : now - std::min(wait.seconds, period_);
  }
  if (report.stage != entry.report.stage) entry.stage_began = now;
  entry.heard = now;
  entry.report = std::move(report);
}

bool Roster::is_silent(int rank, double now) const {
  const Entry& entry = entries_.at(rank);
  return entry.hung_up || now - entry.heard > 3 * period_;
}

std::vector<Stall> Roster::stalls(double now) const {
  std::map<Stall::Key, Stall> by_key;
  for (int rank = 0; rank < std::ssize(entries_); ++rank) {
    if (is_silent(rank, now)) continue;
    const Entry& entry = entries_[rank];
    for (const control::WaitReport& wait : entry.report.waits) {
      const Stall::Key key{wait.group, wait.sequence};
      Stall& stall = by_key.try_emplace(key, Stall{key, wait.call}).first->second;
      const double began = entry.waits_began.at({wait.group, wait.serial});
      stall.seconds = std::max(stall.seconds, entry.heard - began);
      stall.waiting.push_back(rank);
      if (wait.blocks) stall.blocked.push_back(rank);
    }
  }
  std::vector<Stall> lasting;
  for (auto& [key, stall] : by_key) {
    if (stall.seconds <= 1.5 * period_) continue;
    find_missing(stall, now);
    lasting.push_back(std::move(stall));
  }
  return lasting;
}

// The members of a group are the ranks that report it, so no heartbeat grows with the job.
void Roster::find_missing(Stall& stall, double now) const {
  const auto [id, sequence] = stall.key;
  std::vector<int> idle;
  std::vector<int> unheard;
  for (int rank = 0; rank < std::ssize(entries_); ++rank) {
    const std::vector<control::GroupReport>& groups = report_of(rank).groups;
    const auto group = std::ranges::find(groups, id, &control::GroupReport::id);
    if (group == groups.end()) {
      if (is_silent(rank, now)) unheard.push_back(rank);  // It may have become a member since.
    } else if (group->entered < sequence) {
      stall.missing.push_back(rank);
    } else if (group->finished < sequence && !std::ranges::binary_search(stall.waiting, rank)) {
      idle.push_back(rank);
    }
  }
  stall.all_have_entered = stall.missing.empty() && !idle.empty();
  if (stall.missing.empty()) stall.missing = idle.empty() ? unheard : idle;
}

const char* Roster::state_of(int rank, double now) const {
  const Entry& entry = entries_[rank];
  if (entry.hung_up) return entry.report.stage >= Stage::parted ? "ended" : "dead";
  if (is_silent(rank, now)) return "silent";
  return entry.report.stage == Stage::running ? "running" : "ended";
}

control::JobStatus Roster::status(double now) const {
  control::JobStatus status{.seconds = now};
  for (const Entry& entry : entries_) {
    const auto rank = static_cast<int>(status.ranks.size());
    status.ranks.push_back({entry.report, state_of(rank, now), now - entry.heard});
  }

  const std::vector<Stall> all = stalls(now);
  std::set<int> roots;
  for (const Stall& stall : all) {
    for (const auto& [rank, link] : follow(stall, all).roots) roots.insert(rank);
    for (const int rank : stall.waiting) {
      control::RankStatus& waiter = status.ranks[rank];
      if (!waiter.waits_in.empty() && !std::ranges::binary_search(stall.blocked, rank)) continue;
      waiter.waits_for = stall.missing;
      waiter.waits_in = stall.call;
      waiter.waited_seconds = stall.seconds;
    }
  }
  status.holding_up.assign(roots.begin(), roots.end());
  status.slowest = roots.empty() ? find_straggler(status.ranks) : *roots.begin();
  return status;
}

WaitChain follow(const Stall& start, const std::vector<Stall>& all) {
  WaitChain chain{{&start}};
  for (std::size_t next = 0; next < chain.links.size(); ++next) {
    const Stall* link = chain.links[next];
    for (const int rank : link->missing) {
      bool is_blocked = false;
      for (const Stall& other : all) {
        if (!std::ranges::binary_search(other.blocked, rank)) continue;
        is_blocked = true;
        if (std::ranges::count(chain.links, &other) == 0) chain.links.push_back(&other);
      }
      if (!is_blocked) chain.roots.try_emplace(rank, link);
    }
  }
  return chain;
}

}  // namespace lockstep::detail::watchdog
