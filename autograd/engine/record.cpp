// Runs a Function's forward and records it in the graph.
#include <algorithm>
#include <span>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/debug/anomaly.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/base/scoped.h>
#include <lockstep/base/timeline.h>

namespace lockstep::detail {
namespace {

std::optional<std::size_t> position_of(const Tensor& tensor, const Tensors& among) {
  for (std::size_t index = 0; index < among.size(); ++index) {
    if (among[index].is_same(tensor)) return index;
  }
  return std::nullopt;
}

/// Grows whenever a tensor that needs a gradient is written to.
std::uint64_t sum_of_versions(const Node& node, const Tensors& inputs) {
  std::uint64_t sum = 0;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (node.edges[index].function) sum += array_of(inputs[index]).version();
  }
  return sum;
}

Tensors call_forward(Function& function, const Tensors& inputs, Requests& requests) {
  Node& node = node_of(function);
  const Span span(SpanKind::forward, [&] { return function.name(); });
  const NoGrad unrecorded;
  const Scoped open(node.requests, &requests);
  const std::uint64_t versions = sum_of_versions(node, inputs);
  Tensors results = function.forward(inputs);
  for (std::size_t index = 0; index < results.size(); ++index) {
    if (results[index].defined()) continue;
    fail("{}: output {} of forward is undefined", function.name(), index);
  }
  function.setup_context(inputs, results);
  if (sum_of_versions(node, inputs) != versions) {
    fail("{}: forward changed in place an input that requires grad; change a clone()",
         function.name());
  }
  return results;
}

/// Ties `output` to the first of `candidates` whose memory it shares, and says whether any does.
bool link_alias(const Tensor& output, std::span<const Tensor> candidates, bool is_view) {
  for (const Tensor& source : candidates) {
    if (!source.defined() || !array_of(source).shares_memory_with(array_of(output))) continue;
    const Alias& of_source = impl_of(source).alias;
    const bool source_is_base = !of_source.base.defined();
    const Tensor& base = source_is_base ? source : of_source.base;
    const bool keeps_history = is_grad_enabled() || !source.requires_grad();
    impl_of(output).alias = {
        .base = base,
        .base_writes_seen = impl_of(base).recorded_writes,
        .transparent = is_view && keeps_history && (source_is_base || of_source.transparent)};
    return true;
  }
  return false;
}

SavedTensor pack(const Tensor& tensor, const Tensors& inputs, const Tensors& results,
                 const Tensors& outputs) {
  if (!tensor.defined()) return {};
  note_use_by_graph(array_of(tensor));
  SavedTensor saved{.array = array_of(tensor), .version = array_of(tensor).version()};
  const auto output = position_of(tensor, inputs) ? std::nullopt : position_of(tensor, results);
  if (!output) {
    saved.edge = gradient_edge(tensor);
  } else if (outputs[*output].requires_grad()) {
    saved.own_output = output;
  }
  return saved;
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

  Recomputation* replay = Recomputation::current();
  if (replay != nullptr && function->communicates()) replay->note_collective();
  Requests requests;
  const Tensors results = call_forward(*function, inputs, requests);
  if (detecting_anomalies()) inspect_forward(*function, inputs, results);

  // Outputs are new tensors: forward may have returned an input, or a tensor that it keeps.
  Tensors outputs;
  outputs.reserve(results.size());
  for (const Tensor& result : results) {
    const Tensor output(array_of(result));
    if (!link_alias(output, inputs, node.is_view)) link_alias(output, outputs, false);
    if (recorded && is_floating(output.dtype()) &&
        !position_of(result, requests.non_differentiable)) {
      impl_of(output).history = {function, outputs.size()};
    }
    outputs.push_back(output);
  }
  if (!recorded) return outputs;

  node.self = function;
  for (const Tensor& output : outputs) node.outputs.emplace_back(output);
  node.saved.reserve(requests.to_save.size());
  for (const Tensor& tensor : requests.to_save) {
    node.saved.push_back(pack(tensor, inputs, results, outputs));
  }
  node.stamp();
  if (replay != nullptr) replay->note_node(function);
  return outputs;
}

}  // namespace lockstep::detail
