#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep::detail {

/// Keeps copies of a module's buffers, so that forward passes whose gradients are dropped leave no
/// trace in them. A step may have several synchronisations, so there are two points to go back to:
/// the latest commit, and the start of the step.
class BufferRollback {
 public:
  explicit BufferRollback(const Tensors& buffers);

  /// Accepts the buffers as they are now. It copies only those that have changed.
  void commit();
  /// A synchronisation has failed, so the buffers go back to the latest commit.
  void undo_passes();

  /// A pass begins. It continues the open step only if it `accumulates` onto earlier gradients.
  void begin_pass(bool accumulates);
  /// The step's gradients have been used, or found fit to be.
  void accept_step() { step_is_open_ = false; }
  /// The step's gradients will not be used, so the buffers go back to its start.
  void skip_step();
  /// A program may skip a step by a test of its own, which shows only in that no optimizer ran. If
  /// such a step has left NaN in a buffer, this undoes it. It waits for the device.
  void skip_step_if_nan();

  /// The user has cleared a gradient between passes.
  void gradient_cleared();
  void state_loaded();

 private:
  struct Buffer {
    Tensor tensor;
    std::uint64_t committed_version;
    Array committed;  ///< It is never written to, so `at_step_start` may share its memory.
    Array at_step_start;
  };

  void copy_changed();
  void restore_committed();
  void mark_step_start();
  bool step_left_nan() const;

  std::vector<Buffer> buffers_;
  bool step_is_open_ = false;
  /// The count of recorded nodes at the latest commit, until a gradient is cleared.
  std::optional<std::uint64_t> nodes_at_commit_;
};

}  // namespace lockstep::detail
