#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <future>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/array/process.h>
#include <lockstep/comm/failure.h>
#include <lockstep/comm/mpi_lifetime.h>
#include <lockstep/comm/polling.h>

namespace lockstep::detail {
namespace {

constexpr Seconds time_to_join{2};
constexpr Seconds time_to_start_mpi{4};

void print(std::string_view line) { std::fputs(fmt::format("{}\n", line).c_str(), stderr); }

/// Null if there is none to be had in time.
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

void print_each_once(const std::map<int, std::string>& messages) {
  std::map<std::string, std::vector<int>> ranks_by_message;
  for (const auto& [rank, message] : messages) ranks_by_message[message].push_back(rank);
  for (const auto& [rank, message] : messages) {
    const std::vector<int>& ranks = ranks_by_message[message];
    if (rank != ranks.front()) continue;
    print(ranks.size() == messages.size()
              ? message
              : fmt::format("rank {}: {}", fmt::join(ranks, ", rank "), message));
  }
}

/// On rank 0. Whether it has printed every rank's message.
bool print_for_all(Network& network, const std::string& own) {
  std::map<int, std::string> messages{{0, own}};
  const auto complete = [&] { return std::ssize(messages) == network.size(); };
  poll_for(time_to_join, [&] {
    for (const Notice& notice : network.collect(network.process_channel())) {
      if (notice.kind == Notice::Kind::failure) messages[notice.sender] = notice.text;
      if (notice.kind == Notice::Kind::printed) messages.erase(notice.sender);
    }
    return complete() || network.peers_exited() > 0;
  });
  if (!complete()) return false;
  print_each_once(messages);
  for (const Address member : network.process_channel().members) {
    if (member.rank != 0) network.post(member, {Notice::Kind::printed});
  }
  poll_for(time_to_join, [&] { return network.notices_are_sent(); });
  return true;
}

/// On the other ranks. Whether rank 0 has printed this one's message.
bool have_printed(Network& network, const std::string& own) {
  const Address printer = network.process_channel().members.front();
  network.post(printer, {Notice::Kind::failure, own});
  bool printed = false;
  bool hopeless = network.peers_exited() > 0;
  poll_for(time_to_join, [&] {
    for (const Notice& notice : network.collect(network.process_channel())) {
      printed = printed || notice.kind == Notice::Kind::printed;
      // Other ranks may exit on rank 0's word before that word gets here.
      hopeless = hopeless || (notice.kind == Notice::Kind::departure && notice.sender == 0);
    }
    return printed || hopeless;
  });
  if (!printed) network.post(printer, {Notice::Kind::printed});
  return printed;
}

void report(const std::string& message) {
  const std::shared_ptr<Network> network = reach_other_ranks();
  if (network && !network->exiting() &&
      (network->rank() == 0 ? print_for_all(*network, message) : have_printed(*network, message))) {
    return;
  }
  const std::optional<int> rank = network ? network->rank() : launcher_rank();
  print(rank ? fmt::format("rank {}: {}", *rank, message) : message);
}

}  // namespace

void report_failure(std::string_view message) noexcept {
  try {
    report(std::string(message));
  } catch (...) {
    std::fprintf(stderr, "%.*s\n", static_cast<int>(message.size()), message.data());
  }
}

}  // namespace lockstep::detail
