#pragma once

#include <memory>
#include <span>

#include <lockstep/comm/mpi/link.h>

namespace lockstep::detail {

/// An MPI communicator of some ranks of a group, for what a channel cannot carry.
class Subcommunicator {
 public:
  /// It blocks and cannot be aborted, so all `members` must be known to be about to call it.
  Subcommunicator(const MpiLink&, std::span<const int> members);
  Subcommunicator(const Subcommunicator&) = delete;
  Subcommunicator& operator=(const Subcommunicator&) = delete;
  ~Subcommunicator();

  MPI_Comm handle() const { return communicator_; }

 private:
  std::shared_ptr<Network> network_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
};

}  // namespace lockstep::detail
