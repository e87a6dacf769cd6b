#include <lockstep/base/polling.h>
#include <lockstep/comm/mpi/calls.h>
#include <lockstep/comm/mpi/link.h>

namespace lockstep::detail {

Transfers::~Transfers() {
  if (requests_.empty()) return;
  {
    const auto lock = lock_mpi();
    if (network_.closed_) return;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (cargoes_[i].arrives && requests_[i] != MPI_REQUEST_NULL) MPI_Cancel(&requests_[i]);
    }
  }
  // A transfer that has begun cannot be cancelled, so it gets a moment to end.
  poll_for(Seconds(0.1), [&] {
    const auto lock = lock_mpi();
    return test(started()) != MPI_SUCCESS || requests_.empty();
  });
  const auto lock = lock_mpi();
  if (requests_.empty() || network_.closed_) return;
  for (MPI_Request& request : requests_) {
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
  }
  for (const Cargo& cargo : cargoes_) network_.abandoned_.push_back(cargo.array);
}

void Transfers::send(Address receiver, const Array& array, std::size_t offset, std::size_t bytes) {
  const auto lock = lock_mpi();
  MPI_Request& request = add_request({array, /*arrives=*/false});
  check_mpi("MPI_Isend",
            MPI_Isend(array.data<std::byte>() + offset, static_cast<int>(bytes), MPI_BYTE,
                      receiver.rank, receiver.tag, network_.communicator_, &request));
}

void Transfers::receive(int sender, int tag, const Array& array, std::size_t offset,
                        std::size_t bytes) {
  const auto lock = lock_mpi();
  MPI_Request& request = add_request({array, /*arrives=*/true});
  check_mpi("MPI_Irecv", MPI_Irecv(array.data<std::byte>() + offset, static_cast<int>(bytes),
                                   MPI_BYTE, sender, tag, network_.communicator_, &request));
}

bool Transfers::done(std::size_t count) {
  const auto lock = lock_mpi();
  // Open MPI looks first and makes progress afterwards, so one miss proves nothing.
  for (int look = 0; look < 2 && finished_ < count; ++look) check_mpi("MPI_Testall", test(count));
  return finished_ >= count;
}

MPI_Request& Transfers::add_request(Cargo cargo) {
  if (network_.closed_) fail<GroupError>("transfer: MPI has ended on rank {}", network_.rank());
  cargoes_.push_back(std::move(cargo));
  return requests_.emplace_back(MPI_REQUEST_NULL);
}

int Transfers::test(std::size_t count) {
  if (network_.closed_) return MPI_SUCCESS;
  const auto oldest = static_cast<int>(count - finished_);
  int all_done = 0;
  const int code = MPI_Testall(oldest, requests_.data(), &all_done, MPI_STATUSES_IGNORE);
  if (code != MPI_SUCCESS || all_done == 0) return code;
  requests_.erase(requests_.begin(), requests_.begin() + oldest);
  cargoes_.erase(cargoes_.begin(), cargoes_.begin() + oldest);
  finished_ = count;
  return code;
}

}  // namespace lockstep::detail
