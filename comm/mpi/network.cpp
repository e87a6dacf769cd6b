#include <algorithm>
#include <cstring>
#include <ranges>
#include <utility>

#include <lockstep/comm/mpi/bootstrap.h>
#include <lockstep/comm/mpi/calls.h>
#include <lockstep/comm/mpi/network.h>
#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep::detail {
namespace {

/// All notices travel under the tag of the process channel, which carries no data.
constexpr int notice_tag = 0;
/// Short enough for MPI to send in one piece, so that receiving a notice never waits for its
/// sender.
constexpr std::size_t longest_text = 3500;

struct Envelope {
  std::uint64_t finished;
  watchdog::ProgressStamp left;
  Notice::Kind kind;
  int tag;
};

}  // namespace

Network::Network(MPI_Comm communicator) {
  // MPI_Comm_dup would also copy what other libraries have attached to the communicator.
  check_mpi("MPI_Comm_split", MPI_Comm_split(communicator, 0, 0, &communicator_));
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  topology_ = survey(communicator_);
  watch_ = watchdog::watch_over(MpiBootstrap(communicator_));
  int thread_level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&thread_level);
  allows_threads_ = thread_level == MPI_THREAD_MULTIPLE;

  const auto open_to_all = [&] {
    auto channel = open_channel();
    for (int peer = 0; peer < size(); ++peer) channel->members.push_back({peer, channel->tag});
    return channel;
  };
  process_channel_ = open_to_all();
  founding_channel_ = open_to_all();
}

std::shared_ptr<Channel> Network::open_channel() {
  const auto lock = lock_mpi();
  std::erase_if(channels_, [](const auto& entry) { return entry.second.expired(); });
  auto channel = std::make_shared<Channel>();
  channel->tag = next_tag_++;
  channels_[channel->tag] = channel;
  return channel;
}

void Network::connect(Channel& channel, std::vector<Address> members) {
  const auto lock = lock_mpi();
  channel.members = std::move(members);
}

void Network::post(Address address, const Notice& notice) {
  const auto lock = lock_mpi();
  send(address, notice);
}

std::vector<Notice> Network::collect(Channel& channel) {
  const auto lock = lock_mpi();
  deliver_notices();
  return std::exchange(channel.inbox, {});
}

void Network::depart(Channel& channel, const std::string& reason, watchdog::ProgressStamp left) {
  const auto lock = lock_mpi();
  send_departure(channel, reason, left);
  deliver_notices();
}

bool Network::notices_are_sent() {
  const auto lock = lock_mpi();
  deliver_notices();
  return closed_ || outgoing_.empty();
}

void Network::announce_exit(const std::string& how) {
  const std::string whereabouts = watchdog::whereabouts();
  const watchdog::ProgressStamp now = watchdog::current_stamp();
  const auto lock = lock_mpi();
  // The process channel goes last, so a peer that has its notice has all the others too.
  for (const auto& [tag, entry] : std::views::reverse(channels_)) {
    if (const auto channel = entry.lock()) {
      const std::string name = name_member(channel->members, rank());
      send_departure(*channel, fmt::format("{} {} ({})", name, how, whereabouts), now);
    }
  }
  exiting_ = true;
}

int Network::peers_exited() {
  const auto lock = lock_mpi();
  deliver_notices();
  return peers_exited_;
}

void Network::close() {
  const auto lock = lock_mpi();
  closed_ = true;
}

// Notices are for when things go wrong, so an error in sending one has nowhere to go.
void Network::send(Address address, const Notice& notice) {
  if (closed_) return;
  const Envelope envelope{notice.finished, notice.left, notice.kind, address.tag};
  Outgoing& outgoing = outgoing_.emplace_back();
  outgoing.bytes = std::string(sizeof envelope, '\0') + notice.text.substr(0, longest_text);
  std::memcpy(outgoing.bytes.data(), &envelope, sizeof envelope);
  MPI_Isend(outgoing.bytes.data(), static_cast<int>(outgoing.bytes.size()), MPI_BYTE, address.rank,
            notice_tag, communicator_, &outgoing.request);
}

void Network::send_departure(Channel& channel, const std::string& reason,
                             watchdog::ProgressStamp left) {
  if (std::exchange(channel.departed, true)) return;
  const Notice notice{Notice::Kind::departure, reason, channel.finished, left};
  for (const Address member : channel.members) {
    if (member.rank != rank()) send(member, notice);
  }
}

void Network::deliver_notices() {
  if (closed_) return;
  outgoing_.remove_if([](Outgoing& outgoing) {
    int sent = 0;
    return MPI_Test(&outgoing.request, &sent, MPI_STATUS_IGNORE) != MPI_SUCCESS || sent != 0;
  });
  while (true) {
    int arrived = 0;
    MPI_Status status;
    // Open MPI looks first and makes progress afterwards, so one miss proves nothing.
    for (int look = 0; look < 2 && arrived == 0; ++look) {
      MPI_Iprobe(MPI_ANY_SOURCE, notice_tag, communicator_, &arrived, &status);
    }
    if (arrived == 0) return;
    int length = 0;
    MPI_Get_count(&status, MPI_BYTE, &length);
    std::string bytes(static_cast<std::size_t>(length), '\0');
    if (MPI_Recv(bytes.data(), length, MPI_BYTE, status.MPI_SOURCE, notice_tag, communicator_,
                 MPI_STATUS_IGNORE) != MPI_SUCCESS) {
      return;
    }
    Envelope envelope{};
    std::memcpy(&envelope, bytes.data(), sizeof envelope);
    if (envelope.tag == notice_tag && envelope.kind == Notice::Kind::departure) ++peers_exited_;
    if (const auto channel = channels_[envelope.tag].lock()) {
      channel->inbox.push_back({envelope.kind, bytes.substr(sizeof envelope), envelope.finished,
                                envelope.left, status.MPI_SOURCE});
    }
  }
}

std::string name_member(const std::vector<Address>& members, int network_rank) {
  const auto rank = std::ranges::find(members, network_rank, &Address::rank) - members.begin();
  if (rank == network_rank) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (rank {} of the job)", rank, network_rank);
}

}  // namespace lockstep::detail
