#include <algorithm>
#include <utility>

#include <lockstep/base/fail.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/mpi/link.h>
#include <lockstep/comm/mpi/world.h>

namespace lockstep::detail {
namespace {

Membership membership_in(const Network& network, const Channel& channel,
                         std::vector<int> machines) {
  const std::vector<Address>& members = channel.members;
  const auto own = std::ranges::find(members, network.rank(), &Address::rank);
  const Address first = members.front();
  return {.rank = static_cast<int>(own - members.begin()),
          .machines = std::move(machines),
          .processes_on_machine = network.topology().local_size,
          .group_id = digest_with(digest_with(network.watch().network, first.rank), first.serial),
          .job_id = network.watch().job,
          .uses_mpi = true,
          .allows_threads = mpi_allows_threads()};
}

}  // namespace

MpiLink::MpiLink(std::shared_ptr<Network> network, std::shared_ptr<Channel> channel,
                 std::vector<int> machines, const GroupOptions& options)
    : Link(options, membership_in(*network, *channel, std::move(machines))),
      network_(std::move(network)),
      channel_(std::move(channel)) {}

std::string MpiLink::name_of(int rank) const {
  return name_member(channel_->members, channel_->members[rank].rank);
}

void MpiLink::finish_collective() {
  channel_->finished = sequence();
  Link::finish_collective();
}

// Long messages go in chunks, which keeps each within MPI's int count and bounds what is in flight.
void MpiLink::exchange(std::span<const Message> sends, std::span<const Message> receives) {
  std::size_t longest = 0;
  for (const auto messages : {sends, receives}) {
    for (const auto& [peer, array] : messages) {
      if (peer != rank()) longest = std::max(longest, array.nbytes());
    }
  }
  const std::size_t chunk_bytes = message_bytes();
  const std::size_t rounds_ahead = std::max<std::size_t>(messages_ahead / (sends.size() + 1), 2);
  Transfers transfers(*this);
  std::vector<std::size_t> ends_of_rounds;
  for (std::size_t offset = 0; offset < longest; offset += chunk_bytes) {
    if (ends_of_rounds.size() >= rounds_ahead) {
      wait_until(
          [&] { return transfers.done(ends_of_rounds[ends_of_rounds.size() - rounds_ahead]); });
    }
    for (const auto& [peer, array] : receives) {
      if (peer == rank() || offset >= array.nbytes()) continue;
      transfers.receive(peer, array, offset, std::min(chunk_bytes, array.nbytes() - offset));
    }
    for (const auto& [peer, array] : sends) {
      if (peer == rank() || offset >= array.nbytes()) continue;
      transfers.send(peer, array, offset, std::min(chunk_bytes, array.nbytes() - offset));
    }
    ends_of_rounds.push_back(transfers.started());
  }
  if (longest > 0) wait_until([&] { return transfers.done(); });
  Link::exchange(sends, receives);  // This copies what the rank sends to itself.
}

void MpiLink::read_notices() {
  for (Notice& notice : collect_notices()) {
    if (!departure_ || notice.finished < departure_->finished) departure_ = std::move(notice);
  }
  // A peer that finished this collective has done its part, whatever it did next.
  if (departure_ && departure_->finished < sequence()) {
    break_group(departure_->text, departure_->left);
  }
}

void MpiLink::notify_peers(const std::string& reason, watchdog::ProgressStamp left) {
  network_->depart(*channel_, reason, left);
}

Transfers::~Transfers() {
  if (requests_.empty()) return;
  {
    const auto lock = lock_mpi();
    if (network_.closed_) return;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (buffers_[i].kind == PendingBuffer::Kind::receive && requests_[i] != MPI_REQUEST_NULL)
        MPI_Cancel(&requests_[i]);
    }
  }
  // A transfer that has begun cannot be cancelled, so it gets a moment to end.
  poll_for(Seconds(0.1), [&] {
    const auto lock = lock_mpi();
    return test(started()) != MPI_SUCCESS || requests_.empty();
  });
  const auto lock = lock_mpi();
  if (requests_.empty() || network_.closed_) return;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    const auto& [kind, array, result] = buffers_[i];
    // MPI allows a collective to be neither cancelled nor freed.
    if (kind != PendingBuffer::Kind::collective && requests_[i] != MPI_REQUEST_NULL) {
      MPI_Request_free(&requests_[i]);
    }
    network_.abandoned_.insert(network_.abandoned_.end(), {array, result});
  }
}

void Transfers::send(int peer, const Array& array, std::size_t offset, std::size_t bytes) {
  const Address receiver = channel_.members[peer];
  const auto lock = lock_mpi();
  MPI_Request& request = add_request({PendingBuffer::Kind::send, array});
  check_mpi("MPI_Isend",
            MPI_Isend(array.data<std::byte>() + offset, static_cast<int>(bytes), MPI_BYTE,
                      receiver.rank, receiver.tag, network_.communicator_, &request));
}

void Transfers::receive(int peer, const Array& array, std::size_t offset, std::size_t bytes) {
  const auto lock = lock_mpi();
  MPI_Request& request = add_request({PendingBuffer::Kind::receive, array});
  check_mpi("MPI_Irecv",
            MPI_Irecv(array.data<std::byte>() + offset, static_cast<int>(bytes), MPI_BYTE,
                      channel_.members[peer].rank, channel_.tag, network_.communicator_, &request));
}

void Transfers::sum(const Array& terms, const Array& sums, MPI_Comm communicator) {
  const auto lock = lock_mpi();
  MPI_Request& request = add_request({PendingBuffer::Kind::collective, terms, sums});
  check_mpi("MPI_Iallreduce",
            MPI_Iallreduce(terms.data(), sums.data(), static_cast<int>(terms.numel()),
                           terms.dtype() == Dtype::float32 ? MPI_FLOAT : MPI_DOUBLE, MPI_SUM,
                           communicator, &request));
}

bool Transfers::done(std::size_t count) {
  const auto lock = lock_mpi();
  // Open MPI checks first and makes progress afterwards, so one miss proves nothing.
  for (int look = 0; look < 2 && finished_ < count; ++look) check_mpi("MPI_Testall", test(count));
  return finished_ >= count;
}

MPI_Request& Transfers::add_request(PendingBuffer buffer) {
  if (network_.closed_) fail<GroupError>("transfer: MPI has ended on rank {}", network_.rank());
  buffers_.push_back(std::move(buffer));
  return requests_.emplace_back(MPI_REQUEST_NULL);
}

int Transfers::test(std::size_t count) {
  if (network_.closed_) return MPI_SUCCESS;
  const auto oldest = static_cast<int>(count - finished_);
  int all_done = 0;
  const int code = MPI_Testall(oldest, requests_.data(), &all_done, MPI_STATUSES_IGNORE);
  if (code != MPI_SUCCESS || all_done == 0) return code;
  requests_.erase(requests_.begin(), requests_.begin() + oldest);
  buffers_.erase(buffers_.begin(), buffers_.begin() + oldest);
  finished_ = count;
  return code;
}

}  // namespace lockstep::detail
