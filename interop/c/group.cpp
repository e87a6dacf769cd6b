#include <array>

#include <lockstep/comm/mpi.h>
#include <lockstep/interop/c/calls.h>

namespace lockstep::detail {
namespace {

/// MPI would end the job, rather than report any of these.
MPI_Comm communicator_of(int handle) {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (started == 0 || ended != 0) fail("call it between MPI_Init and MPI_Finalize");
  MPI_Comm communicator = MPI_Comm_f2c(handle);
  if (communicator == MPI_Comm{}) fail("{} is not the handle of a communicator", handle);
  return communicator;
}

ReduceOp op_from_c(int op) {
  using enum ReduceOp;
  if (op < LOCKSTEP_SUM || op > LOCKSTEP_MAX) fail("{} is not a reduction", op);
  return std::array{sum, mean, min, max}[op - LOCKSTEP_SUM];
}

}  // namespace

extern "C" {

lockstep_status lockstep_group_world(lockstep_group** group) {
  return status_of(__func__, [&] {
    pointee("group", group) = nullptr;
    *group = new lockstep_group{Group::world()};
  });
}

lockstep_status lockstep_group_from_mpi_handle(int communicator, lockstep_group** group) {
  return status_of(__func__, [&] {
    pointee("group", group) = nullptr;
    *group = new lockstep_group{from_mpi(communicator_of(communicator))};
  });
}

void lockstep_group_free(lockstep_group* group) { delete group; }

lockstep_status lockstep_group_rank(const lockstep_group* group, int* rank) {
  return status_of(__func__, [&] { pointee("rank", rank) = pointee("group", group).group.rank(); });
}

lockstep_status lockstep_group_size(const lockstep_group* group, int* size) {
  return status_of(__func__, [&] { pointee("size", size) = pointee("group", group).group.size(); });
}

lockstep_status lockstep_group_all_reduce(const lockstep_group* group, lockstep_array array,
                                          int op) {
  return status_of(__func__, [&] {
    pointee("group", group).group.all_reduce(array_from_c(array), op_from_c(op));
  });
}

lockstep_status lockstep_group_broadcast(const lockstep_group* group, lockstep_array array,
                                         int root) {
  return status_of(__func__,
                   [&] { pointee("group", group).group.broadcast(array_from_c(array), root); });
}

lockstep_status lockstep_group_barrier(const lockstep_group* group) {
  return status_of(__func__, [&] { pointee("group", group).group.barrier(); });
}

}  // extern "C"
}  // namespace lockstep::detail
