// The second strategy for the inter-node step of an all-reduce: MPI's own, which a site may have
// tuned, or offloaded to its switches with UCC or SHARP. MPI chooses the order of the sum, so its
// bits may depend on an array's length and on the place of an element in it.
#pragma once

#include <mpi.h>

#include <span>

#include <lockstep/comm/mpi/subcommunicator.h>
#include <lockstep/comm/mpi/tree_reduction.h>

namespace lockstep::detail {

/// An MPI communicator of this rank's rail.
class RailCommunicator {
 public:
  /// A step of a collective, which blocks inside MPI until all of `rail` have come.
  RailCommunicator(MpiLink&, std::span<const int> rail);

  /// Whether the slice is a sum that MPI can make, and is long enough to gain by it.
  static bool suits(const RailSlice&);
  /// As tree_all_reduce().
  void all_reduce(const RailSlice&);

 private:
  MpiLink& link_;
  Subcommunicator communicator_;
};

}  // namespace lockstep::detail
