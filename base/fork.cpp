#include <pthread.h>

#include <vector>

#include <lockstep/base/fork.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {
namespace {

struct ForkHandlers {
  ForkHandlers();

  /// How many forks lie between this process and the one that loaded the library. It changes only
  /// in a new child, which has a single thread.
  int depth = 0;
  std::mutex list_mutex;
  std::vector<std::mutex*> mutexes;
};

ForkHandlers& fork_handlers() {
  static Immortal<ForkHandlers> instance;
  return instance.value;
}

void lock_before_fork() {
  fork_handlers().list_mutex.lock();
  for (std::mutex* mutex : fork_handlers().mutexes) mutex->lock();
}

void unlock_after_fork() {
  for (std::mutex* mutex : fork_handlers().mutexes) mutex->unlock();
  fork_handlers().list_mutex.unlock();
}

ForkHandlers::ForkHandlers() {
  pthread_atfork(lock_before_fork, unlock_after_fork, [] {
    ++fork_handlers().depth;
    unlock_after_fork();
  });
}

}  // namespace

OwningProcess::OwningProcess() : fork_depth_(fork_handlers().depth) {}

bool OwningProcess::is_this_one() const { return fork_depth_ == fork_handlers().depth; }

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(fork_handlers().list_mutex);
  fork_handlers().mutexes.push_back(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::scoped_lock lock(fork_handlers().list_mutex);
  std::erase(fork_handlers().mutexes, this);
}

}  // namespace lockstep::detail
