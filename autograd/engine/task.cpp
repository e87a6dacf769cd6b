#include <algorithm>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/autocast.h>
#include <lockstep/autograd/debug/anomaly.h>
#include <lockstep/autograd/debug/observers.h>
#include <lockstep/autograd/engine/evaluate.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/task.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {
namespace {

/// A gradient that has passed a reshape is a view. If nothing else knows its base, it may as well
/// be a tensor of its own, which can then be added to, overwritten or kept without a copy.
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

}  // namespace

Task::Task(const Request& request, Pass& pass, const Task* outer)
    : request_(request),
      pass_(pass),
      depth_(outer != nullptr ? outer->depth_ + 1 : 0),
      weighted_(outer != nullptr && outer->weighted_) {}

Tensors Task::run() {
  std::vector<Visit*> found = discover();
  if (request_.wanted) prune(found);
  // Before any gradient has changed, but after every listener has joined, to hear of the failure.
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
  return std::move(answers_);
}

Task::Visit* Task::visit_behind(const Edge& edge) {
  if (!edge.function) return nullptr;
  const auto found = visits_.find(node_of(*edge.function).sequence);
  return found != visits_.end() && found->second.matters() ? &found->second : nullptr;
}

/// Finds the nodes behind the roots, and counts the edges into each. Unless prune() has yet to say
/// which of them run, it announces each too, while it is in the cache.
std::vector<Task::Visit*> Task::discover() {
  // Edges lead back in time, so grad() need not look at what is older than all that it wants.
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
  answers_.resize(wanted.size());
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    const auto visit = visits_.find(node_of(*wanted[index].function).sequence);
    if (visit != visits_.end()) visit->second.answers.push_back(index);
  }
  std::ranges::sort(found, {},
                    [](const Visit* visit) { return node_of(*visit->function).sequence; });
  for (Visit* visit : found) {
    visit->runs = std::ranges::any_of(node_of(*visit->function).edges, [&](const Edge& edge) {
      return visit_behind(edge) != nullptr;
    });
    announce(*visit);
  }
}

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

void Task::deliver(const Edge& edge, Tensor gradient) {
  Visit* found = visit_behind(edge);
  if (found == nullptr) return;
  Visit& visit = *found;
  if (visit.dependencies == 0) return;  // It had its gradient from deliver_at_once().
  visit.gradients.resize(node_of(*visit.function).outputs.size());
  if (gradient.defined()) add_gradient(visit.gradients[edge.output], std::move(gradient));
  if (--visit.dependencies == 0) ready_.push(&visit);
}

void Task::process(Visit& visit) {
  Function& function = *visit.function;
  prefetch_earlier(function);
  Node& node = node_of(function);
  Tensors gradients = std::move(visit.gradients);
  if (node.leaf.defined()) return process_leaf(visit, gradients);

  run_tensor_hooks(function, gradients, !request_.wanted);
  for (const std::size_t index : visit.answers) {
    answers_[index] = gradients[(*request_.wanted)[index].output];
  }
  if (!visit.runs) return;

  // Other ranks count on a node that communicates, even if nothing has reached it here.
  if (node.replay && node.replay->communicates()) node.restore_saved();
  const bool communicates = function.communicates();
  Tensors results(node.edges.size());
  if (communicates || std::ranges::any_of(gradients, &Tensor::defined)) {
    const Scoped running(running_, &function);
    results =
        communicates ? call_weighted(function, gradients) : evaluate(function, gradients, depth_);
  }
  gradients.clear();
  if (!request_.retain_graph) {
    node.free_saved();
  } else if (node.replay) {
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
  for (const std::size_t index : visit.answers) answers_[index] = gradients[0];
  if (!visit.runs) return;
  if (gradients[0].defined()) {
    evaluate(*visit.function, gradients, depth_);
  } else {
    visit.function->backward(gradients);
  }
}

/// Ranks weigh their losses by their own counts, so gradients cross between them with the weight
/// on.
Tensors Task::call_weighted(Function& function, Tensors& grad_outputs) {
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

/// The sink of the leaf that gets all of its gradient through `edge`, with nothing in between.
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

Array Task::destination(const Function& function, const Edge& edge) {
  const auto sink = direct_sink(function, edge);
  return sink ? sink->destination() : Array();
}

bool Task::deliver_at_once(const Function& function, const Edge& edge, const Tensor& gradient) {
  if (has_observers() || detecting_anomalies() || !direct_sink(function, edge)) return false;
  Visit& visit = visits_.at(node_of(*edge.function).sequence);
  visit.dependencies = 0;
  visit.gradients = {gradient};
  process(visit);
  return true;
}

}  // namespace lockstep::detail
