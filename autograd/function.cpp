// A Function's context: its edges, its saved tensors and its hooks.
#include <algorithm>
#include <atomic>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/function.h>
#include <lockstep/base/scoped.h>

namespace lockstep {
namespace detail {
namespace {

std::atomic<std::uint64_t> sequence_clock = 0;
thread_local std::uint64_t priority_clock = 0;

/// Frees the nodes that only `node` keeps alive. A loop does it, where destructors that called one
/// another would overflow the stack on a long chain.
void free_upstream(Node& node) {
  using Queue = std::vector<std::shared_ptr<Function>>;
  static thread_local Queue* open_queue = nullptr;
  Queue own_queue;
  Queue& queue = open_queue != nullptr ? *open_queue : own_queue;
  const auto hand_over = [&](Edge& edge) {
    if (edge.function) queue.push_back(std::move(edge.function));
  };
  for (Edge& edge : node.edges) hand_over(edge);
  for (SavedTensor& saved : node.saved) hand_over(saved.edge);
  if (open_queue != nullptr) return;

  const Scoped open(open_queue, &own_queue);
  node.hooks.reset();  // These may hold tensors, and through them the same nodes.
  node.replay.reset();
  while (!own_queue.empty()) {
    const std::shared_ptr<Function> last = std::move(own_queue.back());
    own_queue.pop_back();
    prefetch_earlier(*last);
  }
}

Tensor unpack(const Function& function, const SavedTensor& saved, std::size_t index) {
  if (!saved.array.defined()) return {};
  Array values = at_version(saved.array, saved.version);
  if (!values.defined()) {
    fail(
        "{}: saved tensor {} (shape {}) was changed in place after it was saved: its version is {} "
        "but was {}. Change a clone(), or change it after backward",
        function.name(), index, saved.array.shape(), saved.array.version(), saved.version);
  }
  if (saved.edge.function) {
    const Tensor& leaf = node_of(*saved.edge.function).leaf;
    if (leaf.defined() && array_of(leaf).shares_memory_with(values)) return leaf;
  }
  Tensor tensor(std::move(values));
  impl_of(tensor).history =
      saved.own_output ? Edge{node_of(function).self.lock(), *saved.own_output} : saved.edge;
  return tensor;
}

Requests& requests_of(const Function& function, std::string_view call) {
  Requests* requests = node_of(function).requests;
  if (requests == nullptr) {
    fail("{}: {} belongs in forward() or setup_context()", function.name(), call);
  }
  return *requests;
}

}  // namespace

std::string to_string(const Spec& spec) {
  return fmt::format("shape {}, dtype {}, device {}", spec.shape, spec.dtype, spec.device);
}

void Spec::check(std::string_view source, const Tensor& gradient) const {
  if (Spec(gradient) == *this) return;
  fail("{}: the gradient has {}, but its tensor has {}", source, to_string(Spec(gradient)),
       to_string(*this));
}

std::uint64_t nodes_recorded() { return sequence_clock; }

void Node::stamp() {
  sequence = ++sequence_clock;
  priority = ++priority_clock;
}

Interleaving::Interleaving() : start_(priority_clock), end_(priority_clock) {}
Interleaving::~Interleaving() { priority_clock = std::max(end_, priority_clock); }
void Interleaving::begin_branch() { end_ = std::max(end_, std::exchange(priority_clock, start_)); }

NodeHooks& Node::ensure_hooks() {
  if (!hooks) hooks = std::make_unique<NodeHooks>();
  return *hooks;
}

void Node::restore_saved() const {
  if (saved_state == Saved::dropped) replay->run_again();
}

void Node::drop_saved() {
  if (saved_state != Saved::held) return;
  for (SavedTensor& tensor : saved) tensor.array = {};
  saved_state = Saved::dropped;
}

void Node::free_saved() {
  if (replay) {
    replay.reset();
    if (saved_state == Saved::dropped) saved_state = Saved::held;
  }
  if (saved.empty()) return;
  saved.clear();
  saved_state = Saved::freed;
}

void require_unfreed(const Function& function) {
  if (node_of(function).saved_state != Node::Saved::freed) return;
  fail(
      "{}: an earlier backward freed its saved tensors. To go through a graph a second time, give "
      "the first backward retain_graph = true",
      function.name());
}

}  // namespace detail

Function::Function() : node_(std::make_unique<detail::Node>()) {}

Function::~Function() { detail::free_upstream(*node_); }

void Function::setup_context(const Tensors& /*inputs*/, const Tensors& /*outputs*/) {}
bool Function::once_differentiable() const { return false; }
bool Function::communicates() const { return false; }

std::vector<Edge> Function::next_functions() const {
  return {node_->edges.begin(), node_->edges.end()};
}

Tensors Function::saved_tensors() const {
  if (node_->requests != nullptr) return node_->requests->to_save;
  detail::require_unfreed(*this);
  node_->restore_saved();
  Tensors tensors;
  tensors.reserve(node_->saved.size());
  for (const detail::SavedTensor& saved : node_->saved) {
    tensors.push_back(detail::unpack(*this, saved, tensors.size()));
  }
  return tensors;
}

bool Function::needs_input_grad(std::size_t input) const {
  if (input >= node_->edges.size()) {
    detail::fail("{}: needs_input_grad({}), but it has {} inputs", name(), input,
                 node_->edges.size());
  }
  const Edge& edge = node_->edges[input];
  return edge.function != nullptr && !detail::is_pruned(*this, edge);
}

HookHandle Function::register_prehook(std::function<Tensors(const Tensors&)> hook) {
  return node_->ensure_hooks().before.add(std::move(hook));
}

HookHandle Function::register_hook(std::function<Tensors(const Tensors&, const Tensors&)> hook) {
  return node_->ensure_hooks().after.add(std::move(hook));
}

void Function::save_for_backward(Tensors tensors) {
  detail::requests_of(*this, "save_for_backward").to_save = std::move(tensors);
}

void Function::mark_non_differentiable(Tensors outputs) {
  detail::requests_of(*this, "mark_non_differentiable").non_differentiable = std::move(outputs);
}

}  // namespace lockstep
