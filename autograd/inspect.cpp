// Debugging aids: the graph as Graphviz text, observers of the backward pass, and anomaly
// detection.
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <unordered_map>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/inspect.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/scoped.h>

namespace lockstep {

// ---- the graph as text --------------------------------------------------------------------------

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

// ---- observers ----------------------------------------------------------------------------------

namespace {

thread_local std::vector<const std::function<void(const BackwardEvent&)>*> callbacks;

std::string summary(const Tensors& gradients) {
  const NoGrad unrecorded;
  std::string text;
  for (const Tensor& gradient : gradients) {
    text += text.empty() ? " " : ", ";
    if (!gradient.defined()) {
      text += "none";
      continue;
    }
    const auto norm = sqrt(gradient.to(Dtype::float64).pow(2).sum()).item<double>();
    text += fmt::format("{} norm {:.4g}", gradient.shape(), norm);
  }
  return text;
}

bool prints_trace() {
  static const bool wanted = detail::environment_number("LOCKSTEP_TRACE_BACKWARD").value_or(0) != 0;
  return wanted;
}

void print_trace(const BackwardEvent& event) {
  const bool done = event.grad_inputs != nullptr;
  if (done && event.grad_inputs->empty()) return;
  const auto rank = detail::launcher_rank();
  const std::string line =
      fmt::format("{}backward: {:{}}{} {}{}\n", rank ? fmt::format("rank {}: ", *rank) : "", "",
                  2 * event.depth, event.function.name(), done ? "gives" : "gets",
                  summary(done ? *event.grad_inputs : event.grad_outputs));
  std::fputs(line.c_str(), stderr);
}

}  // namespace

bool detail::is_inspected() {
  return prints_trace() || !callbacks.empty() || detecting_anomalies();
}

void detail::notify_observers(const BackwardEvent& event) {
  if (prints_trace()) print_trace(event);
  if (callbacks.empty()) return;
  for (const auto* callback : std::vector(callbacks)) (*callback)(event);
}

BackwardObserver::BackwardObserver(std::function<void(const BackwardEvent&)> callback)
    : callback_(std::move(callback)) {
  callbacks.push_back(&callback_);
}

BackwardObserver::~BackwardObserver() { std::erase(callbacks, &callback_); }

// ---- anomaly detection --------------------------------------------------------------------------

/// The stack at the moment of construction. Symbols are looked up only when it is described.
struct detail::CallSite {
  CallSite() { frames.resize(backtrace(frames.data(), static_cast<int>(frames.size()))); }
  std::vector<void*> frames = std::vector<void*>(64);
};

namespace {

/// What a program prints, or nothing if it cannot be started. No shell sees the arguments.
std::string output_of(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  const detail::OnExit close_reading_end([&] { close(ends[0]); });
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int problem =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (problem != 0) return {};

  std::string output;
  std::array<char, 1024> block{};
  for (ssize_t count = 0; (count = read(ends[0], block.data(), block.size())) > 0;) {
    output.append(block.data(), count);
  }
  waitpid(child, nullptr, 0);
  return output;
}

const link_map* binary_of(const void* address) {
  Dl_info info{};
  void* binary = nullptr;
  dladdr1(address, &info, &binary, RTLD_DL_LINKMAP);
  return static_cast<const link_map*>(binary);
}

std::string describe_frame(const void* return_address, const link_map& binary) {
  std::error_code ignored;
  const std::string path = *binary.l_name != '\0'
                               ? binary.l_name
                               : std::filesystem::read_symlink("/proc/self/exe", ignored).string();
  // One byte back lies inside the call, and so on its line.
  const std::string offset =
      fmt::format("{:#x}", reinterpret_cast<std::uintptr_t>(return_address) - binary.l_addr - 1);
  std::string text = output_of({"addr2line", "-Cfip", "-e", path, offset});
  if (text.empty() || text.starts_with("??")) return path + "+" + offset;
  text.pop_back();
  return text;
}

/// The innermost frames outside this library, a line each: with file and line where the program
/// has debug information and addr2line is installed, and otherwise as binary and offset.
std::string describe(const detail::CallSite& site) {
  constexpr int frames_shown = 3;
  static const char marker = 0;
  const link_map* library = binary_of(&marker);
  std::string text;
  int shown = 0;
  bool entered = false;  // A sanitizer puts frames of its own before the library's.
  for (const void* frame : site.frames) {
    const link_map* binary = binary_of(frame);
    entered = entered || binary == library;
    if (!entered || binary == nullptr || binary == library) continue;
    text += fmt::format("{}  {}", shown > 0 ? "\n" : "", describe_frame(frame, *binary));
    if (++shown == frames_shown) break;
  }
  return text;
}

thread_local int live_detectors = 0;

bool has_nan(const Tensor& tensor) {
  if (!tensor.defined() || !is_floating(tensor.dtype())) return false;
  const Array& values = detail::array_of(tensor);
  const Array is_nan = detail::map("anomaly", detail::functor::NotEqual{}, values, values);
  return detail::reduce("anomaly", detail::Reduce::sum, is_nan.reshape({values.numel()}), {0})
      .item<bool>();
}

/// Throws if `function` made a NaN although it was given none.
void blame(const Function& function, std::string_view phase, const Tensors& given,
           const Tensors& made) {
  const auto culprit = std::ranges::find_if(made, has_nan);
  if (culprit == made.end() || std::ranges::any_of(given, has_nan)) return;
  const auto& site = detail::node_of(function).call_site;
  detail::fail("{}: its {} made the first NaN, in result {} (shape {}). It was called {}",
               function.name(), phase, culprit - made.begin(), culprit->shape(),
               site ? "at\n" + describe(*site) : "before anomaly detection was turned on");
}

}  // namespace

bool detail::detecting_anomalies() {
  static const bool everywhere = environment_number("LOCKSTEP_DETECT_ANOMALY").value_or(0) != 0;
  return everywhere || live_detectors > 0;
}

void detail::inspect_forward(const Function& function, const Tensors& inputs,
                             const Tensors& outputs) {
  node_of(function).call_site = std::make_shared<CallSite>();
  // Ops inside a derivative are not the user's: the node that runs them takes the blame.
  if (!is_in_backward()) blame(function, "forward", inputs, outputs);
}

void detail::inspect_backward(const Function& function, const Tensors& grad_outputs,
                              const Tensors& grad_inputs) {
  blame(function, "backward", grad_outputs, grad_inputs);
}

DetectAnomaly::DetectAnomaly() { ++live_detectors; }
DetectAnomaly::~DetectAnomaly() { --live_detectors; }

}  // namespace lockstep
