#pragma once

#include <cstdint>

namespace lockstep::launcher {

struct AllreduceBench {
  std::int64_t min_bytes = 4 << 10;
  std::int64_t max_bytes = 64 << 20;
  bool json = false;
};

/// A collective of the world: times sums of float32 beside MPI_Allreduce, and prints on rank 0.
void run_allreduce_bench(const AllreduceBench&);

}  // namespace lockstep::launcher
