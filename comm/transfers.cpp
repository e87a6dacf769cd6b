#include <lockstep/comm/mpi_calls.h>
#include <lockstep/comm/polling.h>
#include <lockstep/comm/transfers.h>

namespace lockstep::detail {

Transfers::~Transfers() {
  if (requests_.empty()) return;
  {
    const auto lock = lock_mpi();
    if (network_.closed_) return;
    for (const std::size_t index : receives_) {
      if (requests_[index] != MPI_REQUEST_NULL) MPI_Cancel(&requests_[index]);
    }
  }
  // A transfer that has begun cannot be cancelled, so it gets a moment to end.
  poll_for(Seconds(0.1), [&] {
    const auto lock = lock_mpi();
    return test() != MPI_SUCCESS || requests_.empty();
  });
  const auto lock = lock_mpi();
  if (requests_.empty() || network_.closed_) return;
  for (MPI_Request& request : requests_) {
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
  }
  network_.abandoned_.insert(network_.abandoned_.end(), arrays_.begin(), arrays_.end());
}

void Transfers::send(Address receiver, const Array& array, std::size_t offset, std::size_t bytes) {
  const auto lock = lock_mpi();
  MPI_Request& request = add_request(array);
  check_mpi("MPI_Isend",
            MPI_Isend(array.data<std::byte>() + offset, static_cast<int>(bytes), MPI_BYTE,
                      receiver.rank, receiver.tag, network_.communicator_, &request));
}

void Transfers::receive(int sender, int tag, const Array& array, std::size_t offset,
                        std::size_t bytes) {
  const auto lock = lock_mpi();
  MPI_Request& request = add_request(array);
  receives_.push_back(requests_.size() - 1);
  check_mpi("MPI_Irecv", MPI_Irecv(array.data<std::byte>() + offset, static_cast<int>(bytes),
                                   MPI_BYTE, sender, tag, network_.communicator_, &request));
}

bool Transfers::done() {
  const auto lock = lock_mpi();
  check_mpi("MPI_Testall", test());
  return requests_.empty();
}

MPI_Request& Transfers::add_request(const Array& array) {
  if (network_.closed_) fail<GroupError>("transfer: MPI has ended on rank {}", network_.rank());
  arrays_.push_back(array);
  return requests_.emplace_back(MPI_REQUEST_NULL);
}

int Transfers::test() {
  if (network_.closed_) return MPI_SUCCESS;
  int all_done = 0;
  const int code = MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &all_done,
                               MPI_STATUSES_IGNORE);
  if (code == MPI_SUCCESS && all_done != 0) requests_.clear();
  return code;
}

}  // namespace lockstep::detail
