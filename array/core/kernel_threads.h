// How the library's own layers limit the threads of CPU kernels.
#pragma once

namespace lockstep::detail {

/// The number of kernel threads for a process whose user chose none.
void set_default_num_threads(int);
/// Keeps the calling thread's kernels on that thread, as a helper thread must.
void keep_kernels_on_this_thread();

}  // namespace lockstep::detail
