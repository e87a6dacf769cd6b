#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include <lockstep/base/fail.h>
#include <lockstep/comm/control/rpc.h>
#include <lockstep/comm/watchdog/codec.h>
#include <lockstep/comm/watchdog/roster.h>
#include <lockstep/comm/watchdog/status.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {
namespace {

constexpr Seconds time_to_answer{4};
/// Shares of time spent waiting that are closer than this single out nobody.
constexpr double clear_difference = 0.02;

const char* state_of(const Roster& roster, int rank, double now) {
  const Roster::Entry& entry = roster.entries()[rank];
  if (entry.hung_up) return entry.report.stage >= Stage::parted ? "ended" : "dead";
  if (roster.is_silent(rank, now)) return "silent";
  return entry.report.stage == Stage::running ? "running" : "ended";
}

/// The others wait for it, so it waits least.
int find_slowest(const std::vector<RankStatus>& ranks) {
  const auto share = [](const RankStatus& rank) { return rank.report.waiting_share; };
  const auto [least, most] = std::ranges::minmax_element(ranks, {}, share);
  return share(*most) - share(*least) > clear_difference ? least->report.rank : -1;
}

}  // namespace

JobStatus status_of(const Roster& roster, double now) {
  JobStatus status{.program = program_invocation_short_name,
                   .seconds = now,
                   .verdict = standing_verdict().value_or("")};
  for (const Roster::Entry& entry : roster.entries()) {
    const auto rank = static_cast<int>(status.ranks.size());
    status.ranks.push_back({entry.report, state_of(roster, rank, now), now - entry.heard});
    status.ranks.back().report.rank = rank;
  }

  const std::vector<Stall> all = roster.stalls(now);
  std::set<int> roots;
  for (const Stall& stall : all) {
    for (const auto& [rank, link] : follow(stall, all).roots) roots.insert(rank);
    for (const int rank : stall.waiting) {
      RankStatus& waiter = status.ranks[rank];
      if (!waiter.waits_in.empty() && !std::ranges::binary_search(stall.blocked, rank)) continue;
      waiter.waits_for = stall.missing;
      waiter.waits_in = stall.call;
      waiter.waited_seconds = stall.seconds;
    }
  }
  status.holding_up.assign(roots.begin(), roots.end());
  status.slowest = roots.empty() ? find_slowest(status.ranks) : *roots.begin();
  return status;
}

JobStatus ask_for_status(const std::vector<std::string>& addresses, const Secret& secret) {
  EventLoop loop;
  std::optional<JobStatus> status;
  std::size_t refusals = 0;
  const auto take = [&](const std::string& text) {
    if (!status) status = decode<JobStatus>(text);
  };
  for (const std::string& address : addresses) {
    const auto stream = loop.call(address, secret, status_method);
    stream->start({.on_message = take, .on_close = [&] { ++refusals; }});
    stream->send("{}");
  }
  loop.run_until(time_to_answer, [&] { return status || refusals == addresses.size(); });
  if (status) return *status;
  fail("{}: {}", fmt::format("{}", fmt::join(addresses, ", ")),
       refusals == addresses.size() ? "no job is there, or the secret is not its own"
                                    : "the job does not answer; it may be stopped as a whole");
}

}  // namespace lockstep::detail::watchdog
