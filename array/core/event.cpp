#include <mutex>
#include <utility>

#include <lockstep/array/core/event.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {
namespace {

struct Deferred {
  std::mutex mutex;
  std::exception_ptr failure;
};

Deferred& deferred() {
  static Immortal<Deferred> instance;
  return instance.value;
}

thread_local bool keeps_failures_deferred = false;

}  // namespace

void wait(const EventHandle& event) {
  if (!event) return;
  event->block_until_reached();
  if (keeps_failures_deferred) return;
  const std::scoped_lock lock(deferred().mutex);
  if (const auto failure = std::exchange(deferred().failure, nullptr))
    std::rethrow_exception(failure);
}

void defer_failure(std::exception_ptr failure) {
  const std::scoped_lock lock(deferred().mutex);
  if (!deferred().failure) deferred().failure = std::move(failure);
}

KeepFailuresDeferred::KeepFailuresDeferred() : keeps_(keeps_failures_deferred, true) {}

}  // namespace lockstep::detail
