#include <sched.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include <lockstep/base/fail.h>
#include <lockstep/base/limits.h>
#include <lockstep/comm/group.h>
#include <lockstep/comm/mpi/network.h>
#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep::detail {
namespace {

constexpr int notice_tag = 0;
constexpr int first_channel_tag = communicator_tag + 1;
/// In a group of up to this many, a departing rank tells all the others itself.
constexpr std::size_t most_told_directly = 16;
/// Short enough for MPI to send in one piece, so that receiving a notice never waits for its
/// sender.
constexpr std::size_t longest_text = 3500;

struct Envelope {
  std::uint64_t finished;
  watchdog::ProgressStamp left;
  Notice::Kind kind;
  std::uint64_t channel;  ///< The receiver's serial number for it.
};

/// The members that `own` passes a departure to. They are those at each power of two before and
/// after it, so no few ranks can cut the others apart.
std::set<std::size_t> neighbours_of(std::size_t own, std::size_t members) {
  std::set<std::size_t> neighbours;
  for (std::size_t distance = 1; distance < members;
       distance = members <= most_told_directly ? distance + 1 : 2 * distance) {
    neighbours.insert({(own + distance) % members, (own + members - distance) % members});
  }
  return neighbours;
}

int highest_tag() {
  int* value = nullptr;
  int is_set = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&value), &is_set);
  return is_set != 0 ? *value : 32767;  // The standard promises that much.
}

/// The next message with that tag, if one has arrived.
std::optional<MPI_Status> probe(MPI_Comm communicator, int tag) {
  int arrived = 0;
  MPI_Status status;
  // Open MPI checks first and makes progress afterwards, so one miss proves nothing.
  for (int look = 0; look < 2 && arrived == 0; ++look) {
    MPI_Iprobe(MPI_ANY_SOURCE, tag, communicator, &arrived, &status);
  }
  return arrived != 0 ? std::optional(status) : std::nullopt;
}

int length_of(const MPI_Status& status) {
  int length = 0;
  MPI_Get_count(&status, MPI_BYTE, &length);
  return length;
}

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
  topology.local_cores = std::min(CPU_COUNT(&cores), cpu_quota().value_or(CPU_SETSIZE));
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

Network::Network(MPI_Comm communicator) : last_tag_(highest_tag()) {
  // MPI_Comm_dup would also copy what other libraries have attached to the communicator.
  check_mpi("MPI_Comm_split", MPI_Comm_split(communicator, 0, 0, &communicator_));
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  topology_ = find_topology(communicator_);
  watch_ = watchdog::watch_over(MpiBootstrap(communicator_));

  const auto open_to_all = [&] {
    auto channel = open_channel();
    for (int peer = 0; peer < size(); ++peer) {
      channel->members.push_back({peer, channel->tag, channel->serial});
    }
    return channel;
  };
  process_channel_ = open_to_all();
  founding_channel_ = open_to_all();
}

std::shared_ptr<Channel> Network::open_channel() {
  const auto lock = lock_mpi();
  std::erase_if(channels_, [](const auto& entry) { return entry.second.expired(); });
  auto channel = std::make_shared<Channel>();
  channel->tag = free_tag();
  channel->serial = next_serial_++;
  channels_[channel->serial] = channel;
  return channel;
}

// Tags are taken in rotation, so that one is used again as late as can be. By then the peers have
// long known that its last group has ended, and send it nothing more.
int Network::free_tag() {
  const auto tags = static_cast<std::uint64_t>(last_tag_) - first_channel_tag + 1;
  if (tags_taken_ < tags) return first_channel_tag + static_cast<int>(tags_taken_++);
  std::set<int> in_use;
  for (const auto& [serial, entry] : channels_) {
    if (const auto channel = entry.lock()) in_use.insert(channel->tag);
  }
  if (in_use.size() >= tags) {
    fail<GroupError>("Group: this MPI has tags for only {} groups at a time (MPI_TAG_UB is {})",
                     tags, last_tag_);
  }
  while (true) {
    const int tag = first_channel_tag + static_cast<int>(tags_taken_++ % tags);
    if (in_use.contains(tag)) continue;
    discard_messages(tag);
    return tag;
  }
}

/// A group that broke may have left messages that nobody has received.
void Network::discard_messages(int tag) {
  while (const std::optional<MPI_Status> status = probe(communicator_, tag)) {
    const Array& bytes = abandoned_.emplace_back(Array::empty({length_of(*status)}, Dtype::uint8));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi("MPI_Irecv", MPI_Irecv(bytes.data(), length_of(*status), MPI_BYTE, status->MPI_SOURCE,
                                     tag, communicator_, &request));
    MPI_Request_free(&request);
  }
}

void Network::connect(Channel& channel, std::vector<Address> members) {
  const auto lock = lock_mpi();
  channel.members = std::move(members);
  for (const Notice& early : channel.inbox) pass_on(channel, early);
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
  Notice last{Notice::Kind::departure, {}, 0, now};
  for (const auto& [serial, entry] : channels_) {
    const auto channel = entry.lock();
    if (!channel) continue;
    const std::string text =
        fmt::format("{} {} ({})", name_member(channel->members, rank()), how, whereabouts);
    if (channel == process_channel_) {
      last.text = text;
    } else {
      send_departure(*channel, text, now);
    }
  }
  // Notices do not overtake each other, so a peer that has received this one has all the others.
  std::set<int> peers = notified_;
  for (const std::size_t peer : neighbours_of(rank(), size())) peers.insert(static_cast<int>(peer));
  for (const int peer : peers) send(process_channel_->members[peer], last, /*awaits_receipt=*/true);
  exiting_ = true;
}

bool Network::has_a_peer_exited() {
  const auto lock = lock_mpi();
  deliver_notices();
  return has_a_peer_exited_;
}

// This is the nonblocking consensus of Hoefler, Siebert and Lumsdaine: a rank enters the barrier
// once its own notices have been received, and goes on receiving until the barrier ends.
bool Network::have_all_exited() {
  const auto lock = lock_mpi();
  deliver_notices();
  if (closed_ || !outgoing_.empty()) return closed_;
  if (!exit_barrier_) MPI_Ibarrier(communicator_, &exit_barrier_.emplace(MPI_REQUEST_NULL));
  int has_ended = 0;
  return MPI_Test(&*exit_barrier_, &has_ended, MPI_STATUS_IGNORE) == MPI_SUCCESS && has_ended != 0;
}

void Network::close() {
  const auto lock = lock_mpi();
  closed_ = true;
}

// Notices are for when things go wrong, so an error in sending one has nowhere to go.
void Network::send(Address address, const Notice& notice, bool awaits_receipt) {
  if (closed_) return;
  const Envelope envelope{notice.finished, notice.left, notice.kind, address.serial};
  Outgoing& outgoing = outgoing_.emplace_back();
  outgoing.bytes = std::string(sizeof envelope, '\0') + notice.text.substr(0, longest_text);
  std::memcpy(outgoing.bytes.data(), &envelope, sizeof envelope);
  (awaits_receipt ? MPI_Issend : MPI_Isend)(
      outgoing.bytes.data(), static_cast<int>(outgoing.bytes.size()), MPI_BYTE, address.rank,
      notice_tag, communicator_, &outgoing.request);
  notified_.insert(address.rank);
}

/// A departure matters to those in a later collective than it had finished, so only one that had
/// finished fewer than any before it is news.
void Network::spread(Channel& channel, const Notice& departure) {
  const std::vector<Address>& members = channel.members;
  if (members.empty() || departure.finished >= channel.least_told) return;
  channel.least_told = departure.finished;
  const auto own = std::ranges::find(members, rank(), &Address::rank) - members.begin();
  for (const std::size_t member : neighbours_of(own, members.size()))
    send(members[member], departure);
}

void Network::send_departure(Channel& channel, const std::string& reason,
                             watchdog::ProgressStamp left) {
  if (std::exchange(channel.departed, true)) return;
  spread(channel, {Notice::Kind::departure, reason, channel.finished, left});
}

void Network::pass_on(Channel& channel, const Notice& notice) {
  const bool all_were_told = channel.members.size() <= most_told_directly;
  if (notice.kind == Notice::Kind::departure && !all_were_told && !exiting_)
    spread(channel, notice);
}

void Network::deliver_notices() {
  if (closed_) return;
  outgoing_.remove_if([](Outgoing& outgoing) {
    int sent = 0;
    return MPI_Test(&outgoing.request, &sent, MPI_STATUS_IGNORE) != MPI_SUCCESS || sent != 0;
  });
  while (const std::optional<MPI_Status> status = probe(communicator_, notice_tag)) {
    std::string bytes(static_cast<std::size_t>(length_of(*status)), '\0');
    if (MPI_Recv(bytes.data(), length_of(*status), MPI_BYTE, status->MPI_SOURCE, notice_tag,
                 communicator_, MPI_STATUS_IGNORE) != MPI_SUCCESS) {
      return;
    }
    Envelope envelope{};
    std::memcpy(&envelope, bytes.data(), sizeof envelope);
    const auto entry = channels_.find(envelope.channel);
    const auto channel = entry != channels_.end() ? entry->second.lock() : nullptr;
    if (!channel) continue;
    const bool is_exit = channel == process_channel_ && envelope.kind == Notice::Kind::departure;
    has_a_peer_exited_ = has_a_peer_exited_ || is_exit;
    channel->inbox.push_back({envelope.kind, bytes.substr(sizeof envelope), envelope.finished,
                              envelope.left, status->MPI_SOURCE});
    pass_on(*channel, channel->inbox.back());
  }
}

std::string name_member(const std::vector<Address>& members, int network_rank) {
  const auto rank = std::ranges::find(members, network_rank, &Address::rank) - members.begin();
  if (rank == network_rank) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (rank {} of the job)", rank, network_rank);
}

}  // namespace lockstep::detail
