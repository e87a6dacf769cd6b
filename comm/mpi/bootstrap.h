#pragma once

#include <mpi.h>

#include <lockstep/comm/mpi/calls.h>
#include <lockstep/comm/watchdog/watch.h>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
