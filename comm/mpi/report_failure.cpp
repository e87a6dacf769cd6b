#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <future>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/group.h>
#include <lockstep/comm/mpi/network.h>
#include <lockstep/comm/mpi/report_failure.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/comm/watchdog/rank_state.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail {
namespace {

constexpr Seconds time_to_join{2};
constexpr Seconds time_to_start_mpi{4};

using control::Failure;

void print(int culprit, const std::string& lines) {
  control::record_first_cause({culprit, Failure::Kind::error, lines});
  std::fputs(fmt::format("{}\n", lines).c_str(), stderr);
}

Notice notice_of(const std::string& message) {
  return {watchdog::tells_of_missed_peer(message) ? Notice::Kind::echo : Notice::Kind::failure,
          message};
}

/// The world's network, or null if it cannot be opened in time.
std::shared_ptr<Network> reach_other_ranks() {
  if (auto network = world_network_if_open()) return network;
  // A program that runs MPI itself may be anywhere in its own order of collectives.
  if (!launcher_rank() || mpi_has_started()) return nullptr;
  // Starting MPI blocks until every rank does it, so a thread that can be left behind tries it.
  std::packaged_task start(world_network);
  auto started = start.get_future();
  std::thread(std::move(start)).detach();
  return started.wait_for(time_to_start_mpi) == std::future_status::ready ? started.get() : nullptr;
}

/// An echo is an error that only follows from a peer's leaving. Echoes are left out, unless there
/// is nothing else.
void print_each_once(const std::map<int, Notice>& failures) {
  const auto is_echo = [](const auto& entry) { return entry.second.kind == Notice::Kind::echo; };
  const bool only_echoes = std::ranges::all_of(failures, is_echo);
  std::map<std::string, std::vector<int>> ranks_by_message;
  for (const auto& [rank, failure] : failures) ranks_by_message[failure.text].push_back(rank);
  std::vector<std::string> lines;
  int culprit = Failure::no_rank;
  for (const auto& entry : failures) {
    const std::string& message = entry.second.text;
    const std::vector<int>& ranks = ranks_by_message[message];
    if (entry.first != ranks.front() || (is_echo(entry) && !only_echoes)) continue;
    if (lines.empty() && ranks.size() < failures.size()) culprit = ranks.front();
    lines.push_back(ranks.size() == failures.size()
                        ? message
                        : fmt::format("rank {}: {}", fmt::join(ranks, ", rank "), message));
  }
  print(culprit, fmt::format("{}", fmt::join(lines, "\n")));
}

/// Rank 0's side: it gathers every rank's message. Returns whether all came and were printed.
bool print_for_all(Network& network, const std::string& own) {
  std::map<int, Notice> messages{{0, notice_of(own)}};
  const auto complete = [&] { return std::ssize(messages) == network.size(); };
  poll_for(time_to_join, [&] {
    for (const Notice& notice : network.collect(network.process_channel())) {
      if (notice.kind == Notice::Kind::printed) {
        messages.erase(notice.sender);
      } else if (notice.kind != Notice::Kind::departure) {
        messages.insert_or_assign(notice.sender, notice);
      }
    }
    return complete() || network.has_a_peer_exited() || watchdog::standing_verdict();
  });
  if (!complete()) return false;
  print_each_once(messages);
  for (const Address member : network.process_channel().members) {
    if (member.rank != 0) network.post(member, {Notice::Kind::printed});
  }
  poll_for(time_to_join, [&] { return network.notices_are_sent(); });
  return true;
}

/// The other ranks' side. Returns whether rank 0 has printed this rank's message.
bool have_printed(Network& network, const std::string& own) {
  const Address printer = network.process_channel().members.front();
  network.post(printer, notice_of(own));
  bool printed = false;
  bool hopeless = network.has_a_peer_exited();
  poll_for(time_to_join, [&] {
    for (const Notice& notice : network.collect(network.process_channel())) {
      printed = printed || notice.kind == Notice::Kind::printed;
      // Other ranks may exit on rank 0's word before that word gets here.
      hopeless = hopeless || (notice.kind == Notice::Kind::departure && notice.sender == 0);
    }
    return printed || hopeless || watchdog::standing_verdict();
  });
  if (!printed) network.post(printer, {Notice::Kind::printed});
  return printed;
}

/// Whether the message only repeats a verdict, which the watchdog has printed once for all ranks.
bool echoes_verdict(const std::string& message) {
  const bool misses_peer = watchdog::tells_of_missed_peer(message);
  if (misses_peer) watchdog::report_now();
  const Failure* verdict = watchdog::standing_verdict();
  return verdict != nullptr && (misses_peer || message.find(verdict->text) != std::string::npos);
}

void report(const std::string& message) {
  if (is_forked_from_rank()) {
    // The child's failure is not the job's, and it must not speak over its parent's connections.
    std::fputs((message + '\n').c_str(), stderr);
    return;
  }
  const std::shared_ptr<Network> network = reach_other_ranks();
  if (network && !network->exiting() && !watchdog::standing_verdict() &&
      (network->rank() == 0 ? print_for_all(*network, message) : have_printed(*network, message))) {
    return;
  }
  if (echoes_verdict(message)) return;
  const std::optional<int> rank = network ? network->rank() : launcher_rank();
  print(rank.value_or(Failure::no_rank),
        rank ? fmt::format("rank {}: {}", *rank, message) : message);
}

void record_uncaught(const std::exception_ptr& exception) {
  Failure failure{launcher_rank().value_or(0), Failure::Kind::uncaught};
  try {
    std::rethrow_exception(exception);
  } catch (const GroupError& error) {
    failure.kind = Failure::Kind::uncaught_echo;
    failure.text = error.what();
  } catch (const std::exception& error) {
    failure.text = error.what();
  } catch (...) {
    failure.text = "it is not a std::exception";
  }
  control::record_failure(failure);
  if (!watchdog::tells_of_missed_peer(failure.text)) return;
  // The peer is probably on its way out. Dying first would have mpirun kill it and blame this rank.
  watchdog::report_now();
  poll_for(time_to_join, [] { return watchdog::standing_verdict() != nullptr; });
}

}  // namespace

void report_uncaught_exceptions() {
  static const std::terminate_handler earlier = std::set_terminate([] {
    const std::exception_ptr exception = std::current_exception();
    if (exception && !is_forked_from_rank()) {
      record_uncaught(exception);
      watchdog::FinalAction::run_all();
    }
    earlier();
  });
}

void report_failure(std::string_view message) noexcept {
  try {
    report(std::string(message));
  } catch (...) {
    std::fprintf(stderr, "%.*s\n", static_cast<int>(message.size()), message.data());
  }
}

}  // namespace lockstep::detail
