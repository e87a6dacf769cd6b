#pragma once

namespace lockstep {

/// How many threads a CPU kernel uses. Unless this or OMP_NUM_THREADS says otherwise, the ranks of
/// a machine share the cores that they may run on.
void set_num_threads(int);
int num_threads();

}  // namespace lockstep
