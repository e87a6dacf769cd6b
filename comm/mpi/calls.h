// What surrounds the library's calls into MPI.
#pragma once

#include <mpi.h>

#include <array>
#include <mutex>

#include <lockstep/base/fail.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// Held for each call that polls or starts a transfer; none of them blocks. It lets one thread
/// shut the others out before MPI ends, and it shows ThreadSanitizer what MPI's own atomics hide.
[[nodiscard]] inline std::unique_lock<std::mutex> lock_mpi() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

inline void check_mpi(const char* function, int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail<GroupError>("{}: {}", function, text.data());
}

}  // namespace lockstep::detail
