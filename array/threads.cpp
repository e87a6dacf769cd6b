#include <atomic>
#include <cstdlib>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/kernel_threads.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/threads.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/limits.h>

namespace lockstep {
namespace {

constexpr int most_threads = 4096;

std::atomic<int> chosen_threads = 0;
std::atomic<int> default_threads = 0;
std::atomic<int> device_threads = 0;
thread_local bool is_helper_thread = false;
thread_local bool is_device_thread = false;

/// The first number of OMP_NUM_THREADS, which may be a list; 0 if there is none.
int threads_from_environment() {
  const std::string text = detail::environment_text("OMP_NUM_THREADS").value_or("");
  const long count = std::strtol(text.c_str(), nullptr, 10);
  return count > 0 && count <= most_threads ? static_cast<int>(count) : 0;
}

}  // namespace

void set_num_threads(int count) {
  if (count < 1 || count > most_threads) {
    detail::fail("set_num_threads: {} is not from 1 to {}", count, most_threads);
  }
  chosen_threads = count;
}

int num_threads() {
  static const int from_environment = threads_from_environment();
  static const int cores = detail::allowed_cores();
  for (const int count : {chosen_threads.load(), from_environment, default_threads.load()}) {
    if (count > 0) return count;
  }
  return cores;
}

void detail::set_default_num_threads(int count) { default_threads = count; }

void detail::keep_kernels_on_this_thread() { is_helper_thread = true; }

int detail::cpu::team_size() {
#if defined(__SANITIZE_THREAD__)
  constexpr bool sanitizer_sees_openmp = false;
#else
  constexpr bool sanitizer_sees_openmp = true;
#endif
  if (is_helper_thread || !sanitizer_sees_openmp) return 1;
  return is_device_thread ? std::max(num_threads() / device_threads, 1) : num_threads();
}

void detail::cpu::share_threads_with_other_devices() {
  is_device_thread = true;
  ++device_threads;
}

}  // namespace lockstep
