#pragma once

#include <memory>
#include <optional>
#include <utility>

namespace lockstep {

class Group;
namespace detail {
struct Job;
}

/// A handle to a job or a collective that runs in the background. Dropping it cancels nothing.
class Work {
 public:
  Work() = default;  ///< Already done.

  /// Blocks until the job has ended, and throws what it threw.
  void wait() const;
  /// Whether wait() would return, or throw, at once.
  bool done() const;

 private:
  friend Group;
  explicit Work(std::shared_ptr<detail::Job> job) : job_(std::move(job)) {}

  std::shared_ptr<detail::Job> job_;
};

/// Work that has a result.
template <class Result>
class WorkFor : public Work {
 public:
  Result get() const {
    wait();
    return result_->value();
  }

 private:
  friend Group;
  WorkFor(Work work, std::shared_ptr<std::optional<Result>> result)
      : Work(std::move(work)), result_(std::move(result)) {}

  std::shared_ptr<std::optional<Result>> result_;
};

}  // namespace lockstep
