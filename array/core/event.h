#pragma once

#include <exception>
#include <memory>

#include <lockstep/base/scoped.h>

namespace lockstep::detail {

/// A point in a device's stream, like a CUDA event. It is reached when all that was enqueued before
/// it has run.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool is_reached() const = 0;
  virtual void block_until_reached() const = 0;
};

/// Null stands for an event that has been reached.
using EventHandle = std::shared_ptr<const Event>;

/// Blocks this thread until the event is reached, and then throws any failure that was deferred.
void wait(const EventHandle&);

/// For a kernel that fails after its launch has returned. What it should have computed may since
/// have gone to other devices, so the next wait() for any device throws the first such failure.
void defer_failure(std::exception_ptr);

/// While one lives, wait() on this thread leaves a deferred failure for a later wait() to throw.
/// It is for work that must not stop half way.
class KeepFailuresDeferred {
 public:
  [[nodiscard]] KeepFailuresDeferred();

 private:
  Scoped<bool> keeps_;
};

}  // namespace lockstep::detail
