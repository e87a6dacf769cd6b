// The backward pass: reverse-mode automatic differentiation, by dependency counting as in PyTorch.
//
// A Task first walks the graph from its roots and counts the edges into each node. It then runs a
// node as soon as all those edges have delivered their gradients, and delivers the node's results
// along its own edges: a topological order, as in Kahn's algorithm. Among the ready nodes, leaves
// run first and then the newest. Everything runs on the calling thread, so the order, and with it
// the rounding of every sum, is the same in every run and on every rank.
//
// A node may call backward() itself (reentrant backward), which nests another Task in the same
// Pass. This file decides when a node runs; evaluate.cpp runs it.
#include <pthread.h>

#include <algorithm>
#include <exception>
#include <queue>
#include <span>
#include <tuple>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/autocast.h>
#include <lockstep/autograd/engine/deferred_products.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/scoped.h>

namespace lockstep {
namespace detail {
namespace {

/// One walk over the graph, for one Request. PyTorch calls it a GraphTask.
class Task {
 public:
  /// `outer` is the task whose node started this one, if any.
  Task(const Request& request, Pass& pass, const Task* outer)
      : request_(request),
        pass_(pass),
        depth_(outer != nullptr ? outer->depth_ + 1 : 0),
        weighted_(outer != nullptr && outer->weighted_) {}

  /// Returns the gradients that grad() wants.
  Tensors run();

  Pass& pass() const { return pass_; }
  bool is_pruned(const Function&, const Edge&);
  std::shared_ptr<GradientSink> direct_sink(const Function&, const Edge&);
  void run_leaf_now(const Edge&, const Tensor& gradient);
  Array gradient_sum(const Function&, const Edge&, const Shape& strides);
  Array take_gradient_sum(const Function&, const Edge&);
  bool defer_product(const Function&, const Edge&, const Array& a, const Array& b);

 private:
  /// What this task knows about one node.
  struct Visit {
    Function* function = nullptr;  ///< The roots keep it alive.
    std::tuple<bool, std::uint64_t, std::uint64_t> priority;
    std::size_t dependencies = 0;  ///< Edges into the node whose gradient has yet to come.
    Tensors gradients;             ///< The sum so far, for each output.
    std::unique_ptr<DeferredProducts> products;  ///< More terms of the first of those sums.
    bool runs = true;
    std::vector<std::size_t> captures;  ///< The entries of Request::wanted that end at this node.
  };
  struct ByPriority {
    bool operator()(const Visit* a, const Visit* b) const { return a->priority < b->priority; }
  };

  std::vector<Visit*> count_dependencies();
  void prune(std::vector<Visit*>&);
  void announce(const Visit&);
  Visit* visit_behind(const Edge&);
  Visit* visit_to_add_to(const Function&, const Edge&);
  void deliver(const Edge&, Tensor gradient);
  void process(Visit&);
  void process_leaf(Visit&, Tensors& gradients);
  Tensors evaluate_weighted(Function&, Tensors& grad_outputs);
  void notify_listeners() const;

  const Request& request_;
  Pass& pass_;
  int depth_;      ///< How many tasks this one is nested in.
  bool weighted_;  ///< Whether gradients are scaled by Pass::weight(). See evaluate_weighted().
  const Function* running_ = nullptr;
  const Function* freed_ = nullptr;  ///< A node that must run, but has lost its saved tensors.
  /// Keyed by Node::sequence, so that neighbours in the graph are neighbours in the table.
  ArenaMap<std::uint64_t, Visit> visits_;
  std::priority_queue<Visit*, std::vector<Visit*>, ByPriority> ready_;
  Tensors captured_;
};

thread_local Task* current_task = nullptr;

Tensors Task::run() {
  std::vector<Visit*> found = count_dependencies();
  if (request_.wanted) prune(found);
  // This fails before any gradient has changed, but after every listener has joined the pass, so
  // that all of them hear of the failure.
  if (freed_ != nullptr) require_unfreed(*freed_);
  notify_listeners();

  const GradMode recording(request_.create_graph);
  const Autocast as_recorded(false);
  for (std::size_t index = 0; index < request_.roots.size(); ++index) {
    deliver(request_.roots[index], request_.seeds[index]);
  }
  while (!ready_.empty()) {
    Visit& visit = *ready_.top();
    ready_.pop();
    process(visit);
  }
  return std::move(captured_);
}

/// Finds the nodes behind the roots, and counts the edges into each. For backward() it also
/// announces each node, while that is in the cache. For grad(), prune() does.
std::vector<Task::Visit*> Task::count_dependencies() {
  // Edges lead to older nodes, so grad() can skip every node that is older than all its inputs.
  std::uint64_t oldest = request_.wanted ? UINT64_MAX : 0;
  for (const Edge& edge : request_.wanted.value_or(std::vector<Edge>())) {
    oldest = std::min(oldest, node_of(*edge.function).sequence);
  }

  std::vector<Visit*> found;
  const auto reach = [&](const Edge& edge) {
    if (!edge.function) return;
    const Node& node = node_of(*edge.function);
    if (node.sequence < oldest) return;
    Visit& visit = visits_[node.sequence];
    if (visit.dependencies++ > 0) return;
    visit.function = edge.function.get();
    prefetch_earlier(*visit.function);
    visit.priority = {node.is_urgent, node.priority, node.sequence};
    // A leaf that was frozen after the forward pass takes no gradient.
    visit.runs = !node.leaf.defined() || impl_of(node.leaf).wants_grad;
    if (!request_.wanted) announce(visit);
    found.push_back(&visit);
  };
  std::ranges::for_each(request_.roots, reach);
  for (std::size_t next = 0; next < found.size();) {
    std::ranges::for_each(node_of(*found[next++]->function).edges, reach);
  }
  return found;
}

/// For grad(): only the nodes that lead to a wanted gradient run.
void Task::prune(std::vector<Visit*>& found) {
  const std::vector<Edge>& wanted = *request_.wanted;
  captured_.resize(wanted.size());
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    const auto visit = visits_.find(node_of(*wanted[index].function).sequence);
    if (visit != visits_.end()) visit->second.captures.push_back(index);
  }
  std::ranges::sort(found, {},
                    [](const Visit* visit) { return node_of(*visit->function).sequence; });
  for (Visit* visit : found) {
    visit->runs = std::ranges::any_of(node_of(*visit->function).edges, [&](const Edge& edge) {
      return visit_behind(edge) != nullptr;
    });
    const Tensor& leaf = node_of(*visit->function).leaf;
    if (request_.accumulates_wanted && leaf.defined() && !visit->captures.empty()) {
      visit->runs = impl_of(leaf).wants_grad;
      visit->captures.clear();
    }
    announce(*visit);
  }
}

/// Tells the pass and the sinks what will run, so that a Reducer knows which gradients to wait for.
void Task::announce(const Visit& visit) {
  if (!visit.runs) return;
  const Node& node = node_of(*visit.function);
  if (node.saved_state == Node::Saved::freed) freed_ = visit.function;
  if (visit.function->communicates()) ++pass_.collectives_ahead;
  if (!node.leaf.defined()) return;
  if (Recomputation::is_outside(node.leaf)) {
    fail(
        "backward: inside a checkpoint's segment it would add twice to the .grad of a leaf "
        "(shape {}); use grad()",
        node.leaf.shape());
  }
  if (const auto sink = impl_of(node.leaf).sink.lock()) sink->announce(pass_, depth_ > 0);
}

/// Null unless the node behind `edge` runs, or grad() captures a gradient there.
Task::Visit* Task::visit_behind(const Edge& edge) {
  if (!edge.function) return nullptr;
  const auto found = visits_.find(node_of(*edge.function).sequence);
  if (found == visits_.end()) return nullptr;
  return found->second.runs || !found->second.captures.empty() ? &found->second : nullptr;
}

/// A gradient that has passed a reshape is a view. If nothing else holds its base, it becomes a
/// tensor of its own, which can then be added to, overwritten or kept without a copy.
void forget_lone_base(const Tensor& gradient) {
  Alias& alias = impl_of(gradient).alias;
  if (TensorAccess::is_only_handle(gradient) && alias.base.defined() &&
      TensorAccess::is_only_handle(alias.base) && !alias.base.requires_grad()) {
    alias = {};
  }
}

void add_gradient(Tensor& sum, Tensor gradient) {
  forget_lone_base(gradient);
  if (!sum.defined()) {
    sum = std::move(gradient);
  } else if (!is_grad_enabled() && is_expendable(sum)) {
    map_into("backward", array_of(sum), functor::Add{}, array_of(sum), array_of(gradient));
  } else {
    sum = sum + gradient;
  }
}

void scale_all(Tensors& gradients, double factor) {
  for (Tensor& gradient : gradients) {
    if (gradient.defined() && is_floating(gradient.dtype())) gradient = gradient * factor;
  }
}

/// Adds a gradient to the node behind `edge`, which is ready once its last gradient has come.
void Task::deliver(const Edge& edge, Tensor gradient) {
  Visit* found = visit_behind(edge);
  if (found == nullptr) return;
  Visit& visit = *found;
  if (visit.dependencies == 0) return;  // It had its gradient from run_leaf_now().
  visit.gradients.resize(node_of(*visit.function).outputs.size());
  if (gradient.defined()) add_gradient(visit.gradients[edge.output], std::move(gradient));
  if (--visit.dependencies > 0) return;
  if (const auto products = std::move(visit.products)) products->flush_into(visit.gradients[0]);
  ready_.push(&visit);
}

/// Runs a ready node, releases its saved tensors, and delivers its results.
void Task::process(Visit& visit) {
  Function& function = *visit.function;
  prefetch_earlier(function);
  Node& node = node_of(function);
  Tensors gradients = std::move(visit.gradients);
  if (node.leaf.defined()) return process_leaf(visit, gradients);

  run_tensor_hooks(function, gradients, !request_.wanted);
  for (const std::size_t index : visit.captures) {
    captured_[index] = gradients[(*request_.wanted)[index].output];
  }
  if (!visit.runs) return;

  // Other ranks wait in the collectives of a node or its recomputation, so those run even if no
  // gradient has reached the node on this rank.
  if (node.recomputation && node.recomputation->communicates()) node.restore_saved();
  const bool communicates = function.communicates();
  Tensors results(node.edges.size());
  if (communicates || std::ranges::any_of(gradients, &Tensor::defined)) {
    const Scoped running(running_, &function);
    results = communicates ? evaluate_weighted(function, gradients)
                           : evaluate(function, gradients, depth_);
  }
  gradients.clear();
  if (!request_.retain_graph) {
    node.free_saved();
  } else if (node.recomputation) {
    node.drop_saved();
  }
  for (std::size_t input = 0; input < results.size(); ++input) {
    deliver(node.edges[input], std::move(results[input]));
  }
  if (communicates) {
    --pass_.collectives_ahead;
    notify_listeners();
  }
}

void Task::process_leaf(Visit& visit, Tensors& gradients) {
  if (weighted_ && visit.runs) scale_all(gradients, 1 / pass_.weight());
  run_tensor_hooks(*visit.function, gradients, false);
  for (const std::size_t index : visit.captures) captured_[index] = gradients[0];
  if (!visit.runs) return;
  if (gradients[0].defined()) {
    evaluate(*visit.function, gradients, depth_);
  } else {
    visit.function->backward(gradients);  // The sink was promised a call.
  }
}

/// Runs a node that communicates. Each rank's loss is a mean over its own count of samples, so
/// gradients are scaled by that count before they mix with other ranks', and scaled back after.
Tensors Task::evaluate_weighted(Function& function, Tensors& grad_outputs) {
  if (weighted_ || pass_.weight() == 1) return evaluate(function, grad_outputs, depth_);
  const Scoped weighted(weighted_, true);
  scale_all(grad_outputs, pass_.weight());
  Tensors results = evaluate(function, grad_outputs, depth_);
  scale_all(results, 1 / pass_.weight());
  return results;
}

void Task::notify_listeners() const {
  for (const auto& listener : pass_.listeners) listener->proceed();
}

bool Task::is_pruned(const Function& function, const Edge& edge) {
  return running_ == &function && request_.wanted && visit_behind(edge) == nullptr;
}

/// The sink of the leaf behind `edge`, if that edge brings the leaf's whole gradient and nothing
/// can observe it on the way. The running node may then hand its gradient straight to the sink.
std::shared_ptr<GradientSink> Task::direct_sink(const Function& function, const Edge& edge) {
  const Node& next = node_of(*edge.function);
  if (running_ != &function || !next.leaf.defined() || request_.wanted || request_.create_graph ||
      weighted_) {
    return {};
  }
  // Nothing may run between this node and the leaf's, least of all a hook that keeps the gradient.
  const Visit& visit = visits_.at(next.sequence);
  const bool only_source = visit.dependencies == 1 && visit.gradients.empty();
  const bool watched = node_of(function).hooks || next.hooks || !impl_of(next.leaf).hooks.empty();
  return visit.runs && only_source && !watched ? impl_of(next.leaf).sink.lock() : nullptr;
}

void Task::run_leaf_now(const Edge& edge, const Tensor& gradient) {
  Visit& visit = visits_.at(node_of(*edge.function).sequence);
  visit.dependencies = 0;
  visit.gradients = {gradient};
  process(visit);
}

/// The node behind `edge`, if the running `function` may add to its gradients with nobody watching.
Task::Visit* Task::visit_to_add_to(const Function& function, const Edge& edge) {
  const bool is_hidden =
      running_ == &function && !request_.create_graph && !node_of(function).hooks;
  return is_hidden ? visit_behind(edge) : nullptr;
}

Array Task::take_gradient_sum(const Function& function, const Edge& edge) {
  Visit* visit = visit_to_add_to(function, edge);
  if (visit == nullptr || visit->gradients.empty()) return {};
  Tensor& sum = visit->gradients[edge.output];
  if (!sum.defined() || !is_expendable(sum) || !array_of(sum).is_contiguous()) return {};
  return array_of(std::exchange(sum, {}));
}

bool Task::defer_product(const Function& function, const Edge& edge, const Array& a,
                         const Array& b) {
  Visit* visit = visit_to_add_to(function, edge);
  if (visit == nullptr || edge.output != 0 || !DeferredProducts::pays_for(a, b)) return false;
  if (!visit->products) {
    if (visit->dependencies < 4) return false;
    visit->products = std::make_unique<DeferredProducts>(a, b, visit->dependencies);
    visit->gradients.resize(node_of(*visit->function).outputs.size());
  }
  if (visit->products->append(a, b)) return true;
  visit->products->flush_into(visit->gradients[0]);
  return visit->products->append(a, b);
}

Array Task::gradient_sum(const Function& function, const Edge& edge, const Shape& strides) {
  Visit* visit = visit_to_add_to(function, edge);
  if (visit == nullptr) return {};
  visit->gradients.resize(node_of(*visit->function).outputs.size());
  Tensor& sum = visit->gradients[edge.output];
  if (!sum.defined()) {
    const Spec& spec = spec_of(edge);
    sum = Tensor(ArrayAccess::view(Array::zeros(spec.shape, spec.dtype, spec.device), spec.shape,
                                   strides, 0));
  } else if (!is_expendable(sum)) {
    sum = Tensor(array_of(sum).clone());
  }
  return array_of(sum);
}

/// Turns runaway nesting into an error while there is still stack enough to throw it.
void require_stack_room() {
  static thread_local const std::uintptr_t limit = [] {
    pthread_attr_t attributes;
    void* lowest = nullptr;
    std::size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return std::uintptr_t{0};
    pthread_attr_getstack(&attributes, &lowest, &size);
    pthread_attr_destroy(&attributes);
    return reinterpret_cast<std::uintptr_t>(lowest) + std::min<std::size_t>(size / 4, 512 << 10);
  }();
  if (reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < limit) {
    fail("backward: backwards are nested too deeply for this thread's stack (see ulimit -s)");
  }
}

std::vector<Edge> edges_of(std::string_view op, const Tensors& inputs) {
  std::vector<Edge> edges;
  for (const Tensor& input : inputs) {
    if (!input.requires_grad()) fail("{}: input {} does not require grad", op, edges.size());
    edges.push_back(gradient_edge(input));
  }
  return edges;
}

Tensors run_task(const Request& request, Pass& pass) {
  Task task(request, pass, current_task);
  const Scoped current(current_task, &task);
  return task.run();
}

}  // namespace

// ---- passes -------------------------------------------------------------------------------------

Request Request::from(const BackwardOptions& options) {
  Request request{.retain_graph = options.retain_graph || options.create_graph,
                  .create_graph = options.create_graph,
                  .accumulates_wanted = true};
  if (!options.inputs.empty()) request.wanted = edges_of("backward", options.inputs);
  return request;
}

void Request::add_root(std::string_view op, const Tensor& output, const Tensor& gradient) {
  if (!output.defined()) fail("{}: the tensor is undefined", op);
  if (!output.requires_grad()) {
    fail("{}: the tensor (shape {}) does not require grad, so it has no history to follow", op,
         output.shape());
  }
  if (gradient.defined()) {
    Spec(output).check(op, gradient);
  } else if (output.numel() != 1) {
    fail("{}: a tensor of shape {} is not a scalar, so it needs a gradient to start from", op,
         output.shape());
  }
  roots.push_back(gradient_edge(output));
  seeds.push_back(gradient.defined()
                      ? gradient
                      : Tensor(Array::full(output.shape(), 1, output.dtype(), output.device())));
}

Tensors run_pass(const Request& request, Pass& pass, std::exception_ptr failure) {
  const auto attempt = [&failure](const auto& action) {
    try {
      action();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  };

  Tensors captured;
  attempt([&] { captured = run_task(request, pass); });

  // Whatever happened, every listener gets to finish: other ranks are waiting for it.
  std::ranges::sort(pass.listeners, {}, &PassListener::creation_order);
  for (const auto& listener : pass.listeners) attempt([&] { listener->flush(); });
  const auto message = failure ? std::optional(message_of(failure)) : std::nullopt;
  for (const auto& listener : pass.listeners) attempt([&] { listener->close(message); });
  for (const auto& listener : pass.listeners) attempt([&] { listener->serve_other_ranks(); });
  for (const auto& listener : pass.listeners) attempt([&] { listener->wait(); });
  if (failure) std::rethrow_exception(failure);
  return captured;
}

Tensors run_backward(const Request& request) {
  if (current_task != nullptr) {
    require_stack_room();
    return run_task(request, current_task->pass());
  }
  Pass pass;
  return run_pass(request, pass);
}

std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

// ---- what a running node may ask of the engine --------------------------------------------------

bool is_in_backward() { return current_task != nullptr; }

bool is_pruned(const Function& function, const Edge& edge) {
  return current_task != nullptr && current_task->is_pruned(function, edge);
}

Array gradient_buffer(const Function& function, std::size_t input) {
  const Edge& edge = node_of(function).edges[input];
  if (const auto sink = is_in_backward() ? current_task->direct_sink(function, edge) : nullptr) {
    if (Array place = sink->destination(); place.defined()) return place;
  }
  const Spec& spec = spec_of(edge);
  return Array::empty(spec.shape, spec.dtype, spec.device);
}

GradientTarget gradient_target(const Function& function, std::size_t input) {
  const Edge& edge = node_of(function).edges[input];
  if (is_in_backward() && !is_inspected()) {
    const auto sink = current_task->direct_sink(function, edge);
    Array sum = sink ? sink->lend_sum() : current_task->take_gradient_sum(function, edge);
    if (sum.defined()) return {std::move(sum), Write::accumulate};
  }
  return {gradient_buffer(function, input), Write::overwrite};
}

bool defer_product(const Function& function, std::size_t input, const Array& a, const Array& b) {
  return is_in_backward() && !is_inspected() &&
         current_task->defer_product(function, node_of(function).edges[input], a, b);
}

Array gradient_sum(const Function& function, std::size_t input, const Shape& strides) {
  if (!is_in_backward() || is_inspected()) return {};
  return current_task->gradient_sum(function, node_of(function).edges[input], strides);
}

Tensor hand_over(const Function& function, std::size_t input, Tensor gradient) {
  const Edge& edge = node_of(function).edges[input];
  if (!is_in_backward() || is_inspected() || !current_task->direct_sink(function, edge)) {
    return gradient;
  }
  current_task->run_leaf_now(edge, gradient);
  return {};
}

}  // namespace detail

// ---- the public entry points --------------------------------------------------------------------

using detail::fail;

void Tensor::backward() const { backward(Tensor(), {}); }
void Tensor::backward(BackwardOptions options) const { backward(Tensor(), std::move(options)); }
void Tensor::backward(const Tensor& gradient) const { backward(gradient, {}); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is released.
void Tensor::backward(const Tensor& gradient, BackwardOptions options) const {
  detail::Request request = detail::Request::from(options);
  request.add_root("backward", *this, gradient);
  const Tensors of_non_leaves = detail::run_backward(request);
  const GradMode recording(options.create_graph);
  for (std::size_t index = 0; index < of_non_leaves.size(); ++index) {
    const auto is_this_one = [&](const Tensor& input) {
      return input.is_same(options.inputs[index]);
    };
    const bool is_repeat = std::ranges::any_of(std::span(options.inputs).first(index), is_this_one);
    if (!of_non_leaves[index].defined() || is_repeat) continue;
    detail::accumulate_grad(detail::impl_of(options.inputs[index]), of_non_leaves[index].clone());
  }
}

Tensors grad(const Tensors& outputs, const Tensors& inputs, GradOptions options) {
  if (options.grad_outputs.empty()) options.grad_outputs.resize(outputs.size());
  if (options.grad_outputs.size() != outputs.size()) {
    fail("grad: {} grad_outputs for {} outputs", options.grad_outputs.size(), outputs.size());
  }
  detail::Request request{.retain_graph = options.retain_graph || options.create_graph,
                          .create_graph = options.create_graph};
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    request.add_root("grad", outputs[index], options.grad_outputs[index]);
  }
  request.wanted = detail::edges_of("grad", inputs);

  Tensors gradients = detail::run_backward(request);
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    Tensor& gradient = gradients[index];
    if (!gradient.defined() && !options.allow_unused) {
      fail("grad: the outputs do not depend on input {} (shape {}); set allow_unused if that is so",
           index, inputs[index].shape());
    }
    // The caller may write to the results, so they must not share memory.
    if (gradient.defined() && !options.create_graph && !detail::is_expendable(gradient)) {
      gradient = gradient.detach().clone();
    }
  }
  return gradients;
}

}  // namespace lockstep
