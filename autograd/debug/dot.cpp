#include <unordered_map>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/inspect.h>

namespace lockstep {
namespace {

using detail::Node;

/// Text that Graphviz shows as it is, inside a quoted label.
std::string escaped(std::string_view text) {
  std::string result;
  for (const char character : text) {
    if (character == '"' || character == '\\') result += '\\';
    if (character == '&') {
      result += "&amp;";
    } else if (character == '\n') {
      result += "\\n";
    } else {
      result += static_cast<unsigned char>(character) < ' ' ? ' ' : character;
    }
  }
  return result;
}

std::string saved_text(const Node& node) {
  if (node.saved_state == Node::Saved::freed) return "\nsaved tensors freed";
  if (node.saved.empty()) return "";
  if (node.saved_state == Node::Saved::dropped) return "\nsaved 0 bytes (checkpoint)";
  std::size_t bytes = 0;
  for (const detail::SavedTensor& saved : node.saved) {
    if (saved.array.defined()) bytes += saved.array.nbytes();
  }
  return fmt::format("\nsaved {} bytes", bytes);
}

std::string node_line(const Function& function, std::size_t number) {
  const Node& node = detail::node_of(function);
  std::string label = function.name();
  for (const detail::Spec& output : node.outputs) {
    label += fmt::format("\n{} {}", output.shape, output.dtype);
  }
  return fmt::format("  n{} [label=\"{}\"{}];\n", number, escaped(label + saved_text(node)),
                     node.leaf.defined() ? ", style=filled" : "");
}

}  // namespace

std::string to_dot(const Tensor& tensor) {
  const Edge root = detail::gradient_edge(tensor);
  std::vector<const Function*> found;
  std::unordered_map<const Function*, std::size_t> numbers;
  const auto number_of = [&](const Edge& edge) {
    const auto [entry, is_new] = numbers.try_emplace(edge.function.get(), found.size());
    if (is_new) found.push_back(edge.function.get());
    return entry->second;
  };
  if (root.function) number_of(root);

  std::string text = "digraph backward {\n  node [shape=box];\n";
  for (std::size_t number = 0; number < found.size(); ++number) {
    text += node_line(*found[number], number);
    for (const Edge& edge : detail::node_of(*found[number]).edges) {
      if (!edge.function) continue;
      text += fmt::format("  n{} -> n{} [label=\"{}\"];\n", number, number_of(edge), edge.output);
    }
  }
  return text + "}\n";
}

}  // namespace lockstep
