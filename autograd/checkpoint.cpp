// Activation checkpointing by recomputation, like PyTorch's with use_reentrant=False.
//
// The first run of a segment records its nodes as a plain call would, and then drops their saved
// tensors. When backward first needs one, the segment runs again, and each node takes the saved
// tensors of its counterpart in that second run. A side-effect log gives the second run the random
// numbers and buffer values that the first saw, and keeps it from changing them twice.
#include <algorithm>

#include <lockstep/autograd/checkpoint.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/base/fail.h>

namespace lockstep {
namespace detail {
namespace {

thread_local Recomputation* current_recomputation = nullptr;

/// Holds saved tensors, and is never part of a graph.
struct KeptInputs final : Function {
  std::string name() const override { return "checkpoint"; }
  Tensors forward(const Tensors& /*inputs*/) override { return {}; }
  Tensors backward(const Tensors& /*grad_outputs*/) override { return {}; }
};

void take_saved_tensors(const Function& original, const Function& recomputed) {
  Node& node = node_of(original);
  const Node& other = node_of(recomputed);
  if (original.name() != recomputed.name() || node.outputs != other.outputs ||
      node.saved.size() != other.saved.size()) {
    fail("checkpoint: the segment ran differently the second time: {} became {}, or changed",
         original.name(), recomputed.name());
  }
  for (std::size_t index = 0; index < node.saved.size(); ++index) {
    node.saved[index].array = other.saved[index].array;
    node.saved[index].version = other.saved[index].version;
  }
  node.saved_state = Node::Saved::held;
}

}  // namespace

Recomputation::Pause::Pause() : none_(current_recomputation, nullptr) {}

Recomputation* Recomputation::current() { return current_recomputation; }

bool Recomputation::is_outside(const Tensor& tensor) {
  return current_recomputation != nullptr &&
         current_recomputation->side_effects_.predates(array_of(tensor));
}

bool Recomputation::is_second_run() {
  return current_recomputation != nullptr && current_recomputation->side_effects_.is_replaying();
}

void Recomputation::keep_inputs(const Tensors& inputs) {
  inputs_ = std::make_shared<KeptInputs>();
  for (const Tensor& input : inputs) {
    SavedTensor& saved = node_of(*inputs_).saved.emplace_back();
    if (!input.defined()) continue;
    note_use_by_graph(array_of(input));
    saved = {array_of(input), array_of(input).version(), gradient_edge(input)};
  }
  if (current_recomputation != nullptr) current_recomputation->note_node(inputs_);
}

Tensors Recomputation::run_first(const Tensors& inputs) {
  keep_inputs(inputs);
  Tensors outputs;
  {
    const Scoped running(current_recomputation, this);
    side_effects_.record([&] { outputs = code_(inputs); });
  }
  if (communicates_ && current_recomputation != nullptr) current_recomputation->note_collective();
  for (const auto& weak : nodes_) {
    const auto function = weak.lock();
    if (!function) continue;
    node_of(*function).recomputation = shared_from_this();
    node_of(*function).drop_saved();
  }
  return outputs;
}

void Recomputation::run_again() {
  const Tensors inputs = inputs_->saved_tensors();
  std::vector<std::shared_ptr<Function>> recomputed;
  {
    const EnableGrad recording;
    const Autocast as_at_first(autocasts_);
    const Scoped running(current_recomputation, this);
    const Scoped collecting(recomputed_, &recomputed);
    side_effects_.replay([&] { code_(inputs); });
  }
  if (recomputed.size() != nodes_.size()) {
    fail(
        "checkpoint: the segment recorded {} ops at first, but {} when it ran again. Neither "
        "requires_grad nor the training mode may change between forward and backward",
        nodes_.size(), recomputed.size());
  }
  for (std::size_t index = 0; index < recomputed.size(); ++index) {
    const auto original = nodes_[index].lock();
    if (original && node_of(*original).saved_state == Node::Saved::dropped) {
      take_saved_tensors(*original, *recomputed[index]);
    }
  }
}

void Recomputation::note_node(const std::shared_ptr<Function>& function) {
  if (recomputed_ != nullptr) {
    recomputed_->push_back(function);
  } else {
    nodes_.push_back(function);
  }
}

}  // namespace detail

Tensors checkpoint(std::function<Tensors(const Tensors&)> segment, const Tensors& inputs) {
  if (!segment) detail::fail("checkpoint: the segment is an empty function");
  if (!is_grad_enabled()) return segment(inputs);
  return std::make_shared<detail::Recomputation>(std::move(segment))->run_first(inputs);
}

}  // namespace lockstep
