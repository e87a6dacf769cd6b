// Counts the library's calls into MPI, through MPI's profiling interface.
#pragma once

#include <atomic>

namespace lockstep::test {

struct MpiCalls {
  std::atomic<int> starts_and_ends = 0;  ///< The program itself uses the PMPI names for these.
  std::atomic<int> on_main_thread = 0;
  std::atomic<int> on_other_threads = 0;
};

MpiCalls& mpi_calls();

}  // namespace lockstep::test
