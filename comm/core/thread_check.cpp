#include <unistd.h>

#include <algorithm>

#include <lockstep/base/fail.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/control/procfs.h>
#include <lockstep/comm/core/job_queue.h>
#include <lockstep/comm/core/thread_check.h>

namespace lockstep::detail {
namespace {

/// Of two threads that are new to a group, whichever comes first gets the next label, so the
/// handshake cannot tell them apart. The first therefore waits this long for the second to show.
constexpr Seconds time_for_second_thread{0.05};
/// A program that starts a thread for each step must not wait each time.
constexpr std::uint32_t most_threads_that_wait = 8;
/// Nor may it use ever more memory. All ranks forget at the same call, so their labels still agree.
constexpr std::size_t most_threads_remembered = 1024;

[[noreturn]] void refuse_two_threads() {
  fail<GroupError>(
      "two threads use one Group at once, so the ranks may pair their calls wrongly; give each "
      "thread a duplicate() of its own");
}

}  // namespace

ThreadIdentity this_thread_identity() {
  thread_local const ThreadIdentity identity{control::process_stat(gettid()).start_ticks, gettid()};
  return identity;
}

ThreadCheck::ThreadCheck(ThreadIdentity creator) { add(creator); }

ThreadLabel ThreadCheck::label_caller(const JobQueue& queue) {
  const ThreadIdentity caller = queue.caller();
  if (caller != previous_caller_) {
    if (!labels_.contains(caller)) {
      if (next_number_ <= most_threads_that_wait) wait_for_second_thread(queue);
      add(caller);
    }
    previous_caller_ = caller;
    previous_label_ = labels_.find(caller)->second;
  }
  if (queue.blocking_calls_have_overlapped()) refuse_two_threads();
  return previous_label_;
}

void ThreadCheck::add(ThreadIdentity thread) {
  if (labels_.size() == most_threads_remembered) labels_.clear();
  const bool is_older = next_number_ > 1 && thread < latest_added_;
  labels_[thread] = {.number = next_number_++, .is_older_than_previous = is_older};
  latest_added_ = thread;
}

void ThreadCheck::wait_for_second_thread(const JobQueue& queue) const {
  const auto is_new = [&](ThreadIdentity thread) { return !labels_.contains(thread); };
  const bool has_come = poll_for(time_for_second_thread, [&] {
    return std::ranges::count_if(queue.threads_awaiting_own_calls(), is_new) > 1;
  });
  if (has_come) refuse_two_threads();
}

}  // namespace lockstep::detail
