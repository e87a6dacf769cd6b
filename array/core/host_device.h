#pragma once

/// Marks a function that both the CPU's kernels and a GPU's call. A constexpr one needs no mark.
#if defined(__CUDACC__)
#define ANY_DEVICE __host__ __device__
#else
#define ANY_DEVICE
#endif
