// What all users of NCCL in a process share: the plugin, the turn, and a safe way to let go.
#pragma once

#include <memory>

#include <lockstep/comm/nccl/plugin.h>

namespace lockstep::detail::nccl {

/// Loads the plugin. Throws an Error that says why, if it cannot.
const Library& library();

/// The right to have NCCL's work in flight, which one communicator of a process has at a time. Two
/// whose kernels start in different orders on different GPUs can wait for each other for ever.
class Lock {
 public:
  Lock();  ///< It does not wait, so it may come away empty.
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();

  bool is_held() const { return held_; }

 private:
  bool held_;
};

/// Destroys a communicator on a thread that is left behind if NCCL hangs.
struct Discard {
  void operator()(Communicator*) const noexcept;
};
using CommunicatorHandle = std::unique_ptr<Communicator, Discard>;

}  // namespace lockstep::detail::nccl
