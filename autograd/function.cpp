// Recording the graph (define-by-run). run() calls a Function's forward, gives the node an edge for
// each input, makes it the history of each output, and packs the tensors that it saved. The rest of
// the file is the Function's context: saved tensors with their version checks, and hooks.
#include <algorithm>
#include <atomic>
#include <span>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/function.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/base/scoped.h>
#include <lockstep/base/timeline.h>

namespace lockstep {
namespace detail {

struct PackedTensor {
  std::any value;
  std::shared_ptr<const SavedTensorsHooks::Unpack> unpack;
  Spec spec;
  std::uint64_t storage;  ///< The serial number of the original's memory.
};

namespace {

thread_local const SavedTensorsHooks* saved_tensors_hooks = nullptr;
std::atomic<std::uint64_t> sequence_clock = 0;
thread_local std::uint64_t priority_clock = 0;

std::optional<std::size_t> position_of(const Tensor& tensor, const Tensors& among) {
  for (std::size_t index = 0; index < among.size(); ++index) {
    if (among[index].is_same(tensor)) return index;
  }
  return std::nullopt;
}

/// The version of each input that needs a gradient. It is empty if none does.
std::vector<std::uint64_t> versions_of(const Node& node, const Tensors& inputs) {
  std::vector<std::uint64_t> versions;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!node.edges[index].function) continue;
    versions.resize(inputs.size());
    versions[index] = array_of(inputs[index]).version();
  }
  return versions;
}

/// Refuses a write to an input that history would not know of.
void check_writes(const Function& function, const Tensors& inputs, const Tensors& results,
                  const std::vector<std::uint64_t>& versions, const Tensors& dirty) {
  for (const Tensor& tensor : dirty) {
    if (position_of(tensor, inputs) && position_of(tensor, results)) continue;
    fail("{}: a tensor given to mark_dirty() must be both an input and an output", function.name());
  }
  for (std::size_t index = 0; index < versions.size(); ++index) {
    if (!node_of(function).edges[index].function) continue;
    const Array& values = array_of(inputs[index]);
    const auto explains_it = [&](const Tensor& other) {
      return values.shares_memory_with(array_of(other));
    };
    if (values.version() == versions[index] || std::ranges::any_of(dirty, explains_it)) continue;
    fail(
        "{}: forward changed in place an input that requires grad; change a clone(), or call "
        "mark_dirty()",
        function.name());
  }
}

Tensors call_forward(Function& function, const Tensors& inputs, ForwardRequests& requests) {
  Node& node = node_of(function);
  const Span span(SpanKind::compute, "forward", [&] { return function.name(); });
  const NoGrad unrecorded;
  const ResidencyScope in_use;
  const Scoped open(node.requests, &requests);
  const std::vector<std::uint64_t> versions = versions_of(node, inputs);
  Tensors results = function.forward(inputs);
  for (std::size_t index = 0; index < results.size(); ++index) {
    if (results[index].defined()) continue;
    fail("{}: output {} of forward is undefined", function.name(), index);
  }
  function.setup_context(inputs, results);
  check_writes(function, inputs, results, versions, requests.dirty);
  return results;
}

/// Marks `output` as a view of the first candidate whose memory it shares. False if there is none.
bool link_alias(const Tensor& output, std::span<const Tensor> candidates, bool is_view) {
  for (const Tensor& source : candidates) {
    if (!source.defined() || !array_of(source).shares_memory_with(array_of(output))) continue;
    const Alias& source_alias = impl_of(source).alias;
    const bool source_is_base = !source_alias.base.defined();
    const Tensor& base = source_is_base ? source : source_alias.base;
    const bool keeps_history = is_grad_enabled() || !source.requires_grad();
    impl_of(output).alias = {
        .base = base,
        .base_writes_seen = impl_of(base).recorded_writes,
        .transparent = is_view && keeps_history && (source_is_base || source_alias.transparent)};
    return true;
  }
  return false;
}

void apply_pack_hook(SavedTensor& saved) {
  const SavedTensorsHooks& hooks = *saved_tensors_hooks;
  const NoGrad unrecorded;
  const Tensor values(std::exchange(saved.array, {}));
  saved.packed = std::make_shared<const PackedTensor>(
      PackedTensor{FunctionAccess::pack(hooks)(values), FunctionAccess::unpack(hooks), Spec(values),
                   ArrayAccess::storage(array_of(values))->serial});
}

/// A sharded weight that Autocast has converted would stay whole until backward. So the weight is
/// saved in its place, and converted again.
void save_original_if_converted(SavedTensor& saved) {
  const std::shared_ptr<Storage> storage = ArrayAccess::storage(saved.array);
  const auto conversion = std::dynamic_pointer_cast<const Conversion>(storage->source);
  if (!conversion || conversion->copy_version != saved.version) return;
  const Tensor values(std::exchange(saved.array, {}));
  const auto convert_again = [conversion, view = ArrayAccess::rebased(array_of(values), nullptr)](
                                 const std::any& /*packed*/) {
    const Array& original = conversion->original;
    if (original.version() != conversion->original_version) {
      fail("backward: a sharded weight (shape {}) was changed in place after the forward pass",
           original.shape());
    }
    return Tensor(ArrayAccess::rebased(view, ArrayAccess::storage(original.to(view.dtype()))));
  };
  saved.packed = std::make_shared<const PackedTensor>(
      PackedTensor{{},
                   std::make_shared<const SavedTensorsHooks::Unpack>(convert_again),
                   Spec(values),
                   storage->serial});
}

/// The saved array, which may have changed since, and the version that it must have.
std::pair<Array, std::uint64_t> stored_values(const Function& function, const SavedTensor& saved) {
  if (!saved.packed) return {saved.array, saved.version};
  const NoGrad unrecorded;
  const Tensor values = (*saved.packed->unpack)(saved.packed->value);
  if (!values.defined() || Spec(values) != saved.packed->spec) {
    fail("{}: it saved a tensor of {}, but the unpack hook returned {}", function.name(),
         to_string(saved.packed->spec),
         values.defined() ? to_string(Spec(values)) : "an undefined one");
  }
  const Array& array = array_of(values);
  const bool is_original = ArrayAccess::storage(array)->serial == saved.packed->storage;
  return {array, is_original ? saved.version : array.version()};
}

SavedTensor pack(const Tensor& tensor, const Tensors& inputs, const Tensors& results,
                 const Tensors& outputs, const Tensors& dirty) {
  if (!tensor.defined()) return {};
  note_use_by_graph(array_of(tensor));
  SavedTensor saved{.array = array_of(tensor), .version = array_of(tensor).version()};
  const bool has_source = ArrayAccess::storage(saved.array)->source != nullptr;
  if ((saved_tensors_hooks != nullptr || has_source) && Recomputation::current() == nullptr) {
    saved_tensors_hooks != nullptr ? apply_pack_hook(saved) : save_original_if_converted(saved);
  }
  const bool is_input = position_of(tensor, inputs) && !position_of(tensor, dirty);
  const auto output = is_input ? std::nullopt : position_of(tensor, results);
  if (!output) {
    saved.edge = gradient_edge(tensor);
  } else if (outputs[*output].requires_grad()) {
    saved.own_output = output;
  }
  return saved;
}

Tensor unpack(const Function& function, const SavedTensor& saved, std::size_t index) {
  if (!saved.array.defined() && !saved.packed) return {};
  const auto [stored, version] = stored_values(function, saved);
  Array values = at_version(stored, version);
  if (!values.defined()) {
    fail(
        "{}: saved tensor {} (shape {}) was changed in place after it was saved: its version is {} "
        "but was {}. Change a clone(), or change it after backward",
        function.name(), index, stored.shape(), stored.version(), version);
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

ForwardRequests& requests_of(const Function& function, std::string_view call) {
  ForwardRequests* requests = node_of(function).requests;
  if (requests == nullptr) {
    fail("{}: {} belongs in forward() or setup_context()", function.name(), call);
  }
  return *requests;
}

/// Frees the nodes that only `node` keeps alive. A loop does it, where destructors that called one
/// another would overflow the stack on a long chain.
void free_upstream(Node& node) {
  using Queue = std::vector<std::shared_ptr<Function>>;
  static thread_local Queue* open_queue = nullptr;
  Queue own_queue;
  Queue& queue = open_queue != nullptr ? *open_queue : own_queue;
  const auto enqueue = [&](Edge& edge) {
    if (edge.function) queue.push_back(std::move(edge.function));
  };
  for (Edge& edge : node.edges) enqueue(edge);
  for (SavedTensor& saved : node.saved) enqueue(saved.edge);
  if (open_queue != nullptr) return;

  const Scoped open(open_queue, &own_queue);
  node.hooks.reset();  // These may hold tensors, and through them the same nodes.
  node.recomputation.reset();
  while (!own_queue.empty()) {
    const std::shared_ptr<Function> last = std::move(own_queue.back());
    own_queue.pop_back();
    prefetch_earlier(*last);
  }
}

}  // namespace

Tensors run(const std::shared_ptr<Function>& function, const Tensors& inputs) {
  Node& node = node_of(*function);
  node.edges.resize(inputs.size());
  bool recorded = false;
  for (std::size_t index = 0; is_grad_enabled() && index < inputs.size(); ++index) {
    if (inputs[index].defined()) node.edges[index] = gradient_edge(inputs[index]);
    recorded = recorded || node.edges[index].function != nullptr;
  }

  Recomputation* recomputation = Recomputation::current();
  if (recomputation != nullptr && function->communicates()) recomputation->note_collective();
  ForwardRequests requests;
  const Tensors results = call_forward(*function, inputs, requests);
  if (detecting_anomalies()) inspect_forward(*function, inputs, results);

  // Outputs are new tensors: forward may have returned an input, or a tensor that it keeps.
  Tensors outputs;
  outputs.reserve(results.size());
  for (const Tensor& result : results) {
    const Tensor output(array_of(result));
    const bool is_dirty = position_of(result, requests.dirty).has_value();
    if (!is_dirty && !link_alias(output, inputs, node.is_view)) link_alias(output, outputs, false);
    if (recorded && is_floating(output.dtype()) &&
        !position_of(result, requests.non_differentiable)) {
      impl_of(output).history = {function, outputs.size()};
    }
    outputs.push_back(output);
  }
  if (recorded) {
    node.self = function;
    for (const Tensor& output : outputs) node.outputs.emplace_back(output);
    node.saved.reserve(requests.to_save.size());
    for (const Tensor& tensor : requests.to_save) {
      node.saved.push_back(pack(tensor, inputs, results, outputs, requests.dirty));
    }
    node.stamp();
    if (recomputation != nullptr) recomputation->note_node(function);
  }
  for (const Tensor& changed : requests.dirty) {
    Tensor& output = outputs[*position_of(changed, results)];
    if (recorded) take_history(changed, output);
    output = changed;
  }
  return outputs;
}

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
  if (saved_state == Saved::dropped) recomputation->run_again();
}

void Node::drop_saved() {
  if (saved_state != Saved::held) return;
  for (SavedTensor& tensor : saved) tensor.array = {};
  saved_state = Saved::dropped;
}

void Node::free_saved() {
  if (recomputation) {
    recomputation.reset();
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

void Function::mark_dirty(Tensors inputs) {
  detail::ForwardRequests& requests = detail::requests_of(*this, "mark_dirty");
  const bool is_recorded =
      std::ranges::any_of(node_->edges, [](const Edge& edge) { return edge.function != nullptr; });
  for (const Tensor& input : inputs) {
    if (is_recorded) detail::require_rewritable(name(), input);
  }
  requests.dirty = std::move(inputs);
}

SavedTensorsHooks::SavedTensorsHooks(Pack pack, Unpack unpack)
    : pack_(std::move(pack)),
      unpack_(std::make_shared<const Unpack>(std::move(unpack))),
      outer_(detail::saved_tensors_hooks) {
  if (!pack_ || !*unpack_) detail::fail("SavedTensorsHooks: a hook is an empty function");
  detail::saved_tensors_hooks = this;
}

SavedTensorsHooks::~SavedTensorsHooks() { detail::saved_tensors_hooks = outer_; }

}  // namespace lockstep
