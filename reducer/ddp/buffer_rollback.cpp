#include <algorithm>
#include <utility>

#include <lockstep/array/core/access.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/reducer/ddp/buffer_rollback.h>

namespace lockstep::detail {
namespace {

bool has_nan(const Array& values) { return isnan(Tensor(values)).sum().item<bool>(); }

}  // namespace

BufferRollback::BufferRollback(const Tensors& buffers) : nodes_at_commit_(nodes_recorded()) {
  for (const Tensor& tensor : buffers) {
    const Array copy = array_of(tensor).clone();
    buffers_.push_back({tensor, array_of(tensor).version(), copy, copy});
  }
}

void BufferRollback::copy_changed() {
  for (Buffer& buffer : buffers_) {
    const Array& values = array_of(buffer.tensor);
    if (values.version() == buffer.committed_version) continue;
    buffer.committed = values.clone();
    buffer.committed_version = values.version();
  }
}

void BufferRollback::mark_step_start() {
  for (Buffer& buffer : buffers_) buffer.at_step_start = buffer.committed;
}

void BufferRollback::restore_committed() {
  for (const Buffer& buffer : buffers_) {
    const Array& values = array_of(buffer.tensor);
    if (values.version() == buffer.committed_version) continue;
    preserve_for_graph(values);
    values.copy_(buffer.committed);
  }
  // Only now, since buffers may be views of one array, and so share a version.
  for (Buffer& buffer : buffers_) buffer.committed_version = array_of(buffer.tensor).version();
}

void BufferRollback::commit() {
  copy_changed();
  nodes_at_commit_ = nodes_recorded();
}

void BufferRollback::undo_passes() {
  restore_committed();
  commit();
}

void BufferRollback::begin_pass(bool accumulates) {
  if (!std::exchange(step_is_open_, true) || !accumulates) mark_step_start();
  nodes_at_commit_.reset();
}

void BufferRollback::skip_step() {
  if (!std::exchange(step_is_open_, false)) return;
  for (Buffer& buffer : buffers_) {
    if (buffer.committed.shares_memory_with(buffer.at_step_start)) continue;
    buffer.committed = buffer.at_step_start;
    buffer.committed_version = UINT64_MAX;  // No array has it, so the buffer counts as changed.
  }
  restore_committed();
}

bool BufferRollback::step_left_nan() const {
  return std::ranges::any_of(buffers_, [](const Buffer& buffer) {
    const Array& values = array_of(buffer.tensor);
    const bool has_changed = values.version() != buffer.committed_version ||
                             !buffer.committed.shares_memory_with(buffer.at_step_start);
    return has_changed && has_nan(values) && !has_nan(buffer.at_step_start);
  });
}

void BufferRollback::skip_step_if_nan() {
  if (step_is_open_ && step_left_nan()) skip_step();
}

void BufferRollback::gradient_cleared() {
  // Once a forward pass has been recorded, there is no telling who has changed a buffer.
  if (std::exchange(nodes_at_commit_, {}) != nodes_recorded()) return;
  skip_step_if_nan();
  copy_changed();
}

void BufferRollback::state_loaded() {
  commit();
  mark_step_start();
}

}  // namespace lockstep::detail
