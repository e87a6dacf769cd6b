#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include <lockstep/array/core/event.h>
#include <lockstep/array/cuda/faults.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail::cuda {
namespace {

struct Watched {
  std::mutex mutex;
  std::vector<std::shared_ptr<void>> faults;
};

Watched& watched() {
  static Immortal<Watched> instance;
  return instance.value;
}

}  // namespace

IndexFault* watched_fault(CachingAllocator& pinned) {
  const std::scoped_lock lock(watched().mutex);
  const auto& memory = watched().faults.emplace_back(pinned.allocate(sizeof(IndexFault)));
  return std::construct_at(static_cast<IndexFault*>(memory.get()));
}

void collect_faults() {
  const std::scoped_lock lock(watched().mutex);
  for (const auto& memory : watched().faults) {
    IndexFault& fault = *static_cast<IndexFault*>(memory.get());
    const std::atomic_ref state(fault.state);
    if (state.load() != IndexFault::written) continue;
    defer_failure(std::make_exception_ptr(
        Error(fmt::format("{}: index {} is out of range for a dimension of size {}", fault.op,
                          fault.index, fault.size))));
    state.store(IndexFault::clear);
  }
}

}  // namespace lockstep::detail::cuda
