#include <sched.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>
#include <utility>

#include <lockstep/base/fail.h>
#include <lockstep/comm/group.h>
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

/// Lets the ranks of a communicator set up their watchdog.
class MpiBootstrap final : public watchdog::Bootstrap {
 public:
  explicit MpiBootstrap(MPI_Comm communicator) : communicator_(communicator) {
    MPI_Comm_rank(communicator, &rank_);
    MPI_Comm_size(communicator, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void broadcast(std::span<std::byte> bytes, int root) const override {
    const auto count = static_cast<int>(bytes.size());
    check_mpi("MPI_Bcast", MPI_Bcast(bytes.data(), count, MPI_BYTE, root, communicator_));
  }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) const override {
    const auto count = static_cast<int>(own.size());
    check_mpi("MPI_Allgather", MPI_Allgather(own.data(), count, MPI_BYTE, all.data(), count,
                                             MPI_BYTE, communicator_));
  }

 private:
  MPI_Comm communicator_;
  int rank_ = 0;
  int size_ = 0;
};

/// A blocking collective.
Topology find_topology(MPI_Comm communicator) {
  Topology topology;
  int size = 0;
  MPI_Comm_rank(communicator, &topology.rank);
  MPI_Comm_size(communicator, &size);

  MPI_Comm local = MPI_COMM_NULL;
  check_mpi("MPI_Comm_split_type",
            MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local));
  MPI_Comm_size(local, &topology.local_size);
  int machine = topology.rank;
  check_mpi("MPI_Bcast", MPI_Bcast(&machine, 1, MPI_INT, 0, local));
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  check_mpi("MPI_Allreduce",
            MPI_Allreduce(MPI_IN_PLACE, &cores, sizeof cores, MPI_BYTE, MPI_BOR, local));
  topology.local_cores = CPU_COUNT(&cores);
  MPI_Comm_free(&local);

  topology.machines.resize(static_cast<std::size_t>(size));
  check_mpi("MPI_Allgather", MPI_Allgather(&machine, 1, MPI_INT, topology.machines.data(), 1,
                                           MPI_INT, communicator));
  return topology;
}

}  // namespace

std::unique_lock<std::mutex> lock_mpi() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

void check_mpi(const char* function, int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail<GroupError>("{}: {}", function, text.data());
}

Network::Network(MPI_Comm communicator) {
  // MPI_Comm_dup would also copy what other libraries have attached to the communicator.
  check_mpi("MPI_Comm_split", MPI_Comm_split(communicator, 0, 0, &communicator_));
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  topology_ = find_topology(communicator_);
  watch_ = watchdog::watch_over(MpiBootstrap(communicator_));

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
    // Open MPI checks first and makes progress afterwards, so one miss proves nothing.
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
