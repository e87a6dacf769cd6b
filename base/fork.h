// A child of fork() has copies of its parent's objects, but none of its other threads, and it
// shares the parent's files, shared memory and MPI connections. The classes here keep the child
// from touching them.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

namespace lockstep::detail {

/// The process in which an object was made.
class OwningProcess {
 public:
  OwningProcess();

  /// False in a child that has been forked since. It makes no system call.
  bool is_this_one() const;

 private:
  int fork_depth_;
};

/// Holds an object whose destructor joins a thread or acts outside the process. A forked child
/// leaves its copy undestroyed.
template <class T>
class ProcessOwned {
 public:
  template <class... Arguments>
  explicit ProcessOwned(Arguments&&... arguments) : value(std::forward<Arguments>(arguments)...) {}
  ProcessOwned(const ProcessOwned&) = delete;
  ProcessOwned& operator=(const ProcessOwned&) = delete;
  ~ProcessOwned() {
    if (owner_.is_this_one()) std::destroy_at(&value);
  }

  bool is_inherited() const { return !owner_.is_this_one(); }

  union {
    T value;
  };

 private:
  OwningProcess owner_;
};

/// A mutex that fork() holds, so that a child never finds it locked by a thread that it lacks.
/// No thread may hold two at once.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
  ~ForkSafeMutex();
};

}  // namespace lockstep::detail
