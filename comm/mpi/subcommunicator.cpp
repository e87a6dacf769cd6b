#include <vector>

#include <lockstep/comm/mpi/subcommunicator.h>
#include <lockstep/comm/mpi/world.h>

namespace lockstep::detail {

Subcommunicator::Subcommunicator(const MpiLink& link, std::span<const int> members)
    : network_(link.network()) {
  std::vector<int> ranks;
  for (const int member : members) ranks.push_back(link.channel().members[member].rank);
  const auto lock = lock_mpi();
  MPI_Comm parent = network_->communicator_;
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  MPI_Comm_group(parent, &all);
  MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some);
  const int code = MPI_Comm_create_group(parent, some, communicator_tag, &communicator_);
  MPI_Group_free(&some);
  MPI_Group_free(&all);
  check_mpi("MPI_Comm_create_group", code);
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
}

Subcommunicator::~Subcommunicator() {
  if (is_forked_from_rank()) return;
  const auto lock = lock_mpi();
  if (!network_->closed_) MPI_Comm_free(&communicator_);
}

}  // namespace lockstep::detail
