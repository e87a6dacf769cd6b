#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep::detail {

/// Keeps copies of a module's buffers, so that forward passes whose gradients are dropped leave no
/// trace in them. A step may have several synchronisations, so there are two points to go back to.
class BufferRollback {
 public:
  explicit BufferRollback(const Tensors& buffers);

  /// Accepts the buffers as they are now. It copies only those that have changed.
  void commit();
  /// Makes the latest commit the start of a step.
  void begin_step();
  /// Goes back to the latest commit.
  void undo_passes();
  /// Goes back to the start of the step.
  void undo_step();
  /// Whether a buffer that had no NaN at the start of the step has one now. It waits for the
  /// device.
  bool step_left_nan() const;

 private:
  struct Buffer {
    Tensor tensor;
    std::uint64_t committed_version;
    Array committed;  ///< Never written to, so the next may share its memory.
    Array at_step_start;
  };

  std::vector<Buffer> buffers_;
};

}  // namespace lockstep::detail
