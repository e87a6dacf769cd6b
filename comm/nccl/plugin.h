// The library's side of liblockstep_nccl.so. It needs neither CUDA nor NCCL to compile.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/array/core/event.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail::nccl {

using UniqueId = std::array<char, 128>;
using GpuUuid = std::array<char, 16>;

/// One call of NCCL, on contiguous arrays of one GPU. One with nothing to move is left out.
struct Operation {
  enum class Kind { all_reduce, reduce, reduce_scatter, broadcast, all_gather, send, receive };

  Kind kind;
  Array source;       ///< Undefined in a receive.
  Array destination;  ///< Undefined in a send, and in a reduce on any rank but root.
  EventHandle ready;  ///< An event in the GPU's own stream, after the last use of both arrays.
  int peer = 0;       ///< The other rank, or the root.
  ReduceOp op = ReduceOp::sum;
  /// Multiplies this rank's terms of a sum; all ranks give one, or none. A factor of 0 needs a
  /// sum in place, since the source is cleared first.
  std::optional<double> factor;
};

/// Some consecutive ranks of a non-blocking communicator, each on a GPU of this process and with a
/// stream of its own. It serves one thread at a time. No call waits, but the destructor may hang.
class Communicator {
 public:
  /// Aborts what is in flight, and holds its arrays until the streams have let go of them.
  virtual ~Communicator() = default;

  /// Enqueues the operations as one grouped call, after those in flight. The previous call must be
  /// in the stream, which each of the other functions tells.
  virtual void start(std::vector<Operation>) = 0;
  /// An event after all that was started on the first GPU. Null until NCCL has enqueued it.
  virtual EventHandle try_to_record() = 0;
  /// Whether some work was started that has not been seen to end.
  virtual bool has_work_in_flight() const = 0;
  /// Whether it has connected, and all that was started has run. Throws what NCCL reports.
  virtual bool is_idle() = 0;
  /// Makes each GPU's own stream wait for what was started, so that the host need not. Returns
  /// false for as long as NCCL has not enqueued it.
  virtual bool try_to_hand_over() = 0;
};

class Library {
 public:
  virtual ~Library() = default;
  virtual GpuUuid uuid_of(int gpu) const = 0;
  virtual UniqueId make_id() const = 0;
  /// Begins to connect `gpus`, as the ranks from `first_rank` on.
  virtual std::unique_ptr<Communicator> connect(const UniqueId&, int ranks, int first_rank,
                                                std::span<const int> gpus) const = 0;
};

/// Loads the plugin. Throws an Error that says why, if it cannot.
const Library& library();

/// Destroys a communicator on a thread that is left behind if NCCL hangs.
struct Discard {
  void operator()(Communicator*) const noexcept;
};
using CommunicatorHandle = std::unique_ptr<Communicator, Discard>;

/// The plugin's one symbol.
extern "C" const Library* lockstep_nccl_library();

}  // namespace lockstep::detail::nccl
