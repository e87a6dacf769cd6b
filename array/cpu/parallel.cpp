#include <omp.h>

#include <atomic>
#include <exception>

#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {

namespace {
std::atomic<int> fixed_sums_holders = 0;
}  // namespace

FixedSums::FixedSums() { ++fixed_sums_holders; }
FixedSums::~FixedSums() { --fixed_sums_holders; }
bool FixedSums::are_wanted() { return fixed_sums_holders > 0; }

int free_threads() { return omp_in_parallel() == 0 ? team_size() : 1; }

void run_pieces(std::int64_t count, std::int64_t grain,
                void (*call)(const void*, std::int64_t, std::int64_t), const void* body) {
  const std::int64_t pieces = divide_up(count, grain);
  const auto run = [&](std::int64_t piece) {
    call(body, piece * grain, std::min(count, (piece + 1) * grain));
  };
  const int threads = pieces > 1 ? free_threads() : 1;
  if (threads == 1) {
    for (std::int64_t piece = 0; piece < pieces; ++piece) run(piece);
    return;
  }

  std::exception_ptr failure;  // None may leave a parallel region.
#pragma omp parallel for num_threads(threads) schedule(static)
  for (std::int64_t piece = 0; piece < pieces; ++piece) {
    try {
      run(piece);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lockstep::detail::cpu
