// The part of a Function that makes it a node of the graph.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include <lockstep/autograd/engine/hook_list.h>
#include <lockstep/autograd/engine/node_arena.h>
#include <lockstep/autograd/function.h>

namespace lockstep::detail {

class CallSite;
class Recomputation;

/// What a tensor, and so its gradient, is like.
struct Spec {
  explicit Spec(const Tensor& tensor)
      : shape(tensor.shape()), dtype(tensor.dtype()), device(tensor.device()) {}
  bool operator==(const Spec&) const = default;
  /// Refuses a gradient that is not like this. `source` says where it came from.
  void check(std::string_view source, const Tensor& gradient) const;

  Shape shape;
  Dtype dtype;
  Device device;
};

std::string to_string(const Spec&);

/// A tensor kept for backward, taken apart so that a saved output does not own its own Function.
struct SavedTensor {
  Array array;
  std::uint64_t version = 0;
  Edge edge;
  std::optional<std::size_t> own_output;
};

struct NodeHooks {
  std::map<std::size_t, TensorHooks> of_outputs;
  std::map<std::size_t, std::weak_ptr<TensorImpl>> retained_outputs;
  HookList<Tensors(const Tensors&)> before;
  HookList<Tensors(const Tensors&, const Tensors&)> after;
};

/// What a Function asks for while its forward runs.
struct Requests {
  Tensors to_save;
  Tensors non_differentiable;
};

struct Node {
  enum class Saved {
    held,
    dropped,  ///< By a checkpoint, which will compute them again.
    freed,    ///< By a backward.
  };

  static void* operator new(std::size_t bytes) { return allocate_on_tape(bytes, alignof(Node)); }
  static void operator delete(void* node) { free_on_tape(node, sizeof(Node), alignof(Node)); }

  /// Gives this node a place in time, after all the nodes that its edges lead to.
  void stamp();
  NodeHooks& ensure_hooks();
  /// Has the checkpoint bring back the saved tensors, if it dropped them.
  void restore_saved() const;
  void drop_saved();
  void free_saved();

  TapeVector<Edge> edges;
  TapeVector<Spec> outputs;
  std::uint64_t sequence = 0;
  std::uint64_t priority = 0;  ///< Among ready nodes, the highest runs first.
  bool is_urgent = false;      ///< It runs as soon as it is ready.
  std::weak_ptr<Function> self;
  Tensor leaf;           ///< For an AccumulateGrad.
  bool is_view = false;  ///< A built-in whose output shows its input's memory.

  TapeVector<SavedTensor> saved;
  Saved saved_state = Saved::held;
  std::shared_ptr<Recomputation> replay;

  std::unique_ptr<NodeHooks> hooks;
  std::shared_ptr<const CallSite> call_site;  ///< In anomaly mode.
  Requests* requests = nullptr;               ///< Only during forward.
};

/// How many nodes this process has recorded so far.
std::uint64_t nodes_recorded();

/// While one lives, the branches that this thread records one after another count as recorded side
/// by side. Backward then takes them in turns, which keeps all their devices busy.
class Interleaving {
 public:
  Interleaving();
  Interleaving(const Interleaving&) = delete;
  Interleaving& operator=(const Interleaving&) = delete;
  ~Interleaving();

  void begin_branch();

 private:
  std::uint64_t start_;
  std::uint64_t end_;
};

struct FunctionAccess {
  static Node& node(const Function& function) { return *function.node_; }
};

inline Node& node_of(const Function& function) { return FunctionAccess::node(function); }

/// What the gradient that travels along a non-null edge is like.
inline const Spec& spec_of(const Edge& edge) {
  return node_of(*edge.function).outputs[edge.output];
}

/// Refuses to go on if a backward has freed what `function` saved.
void require_unfreed(const Function& function);

}  // namespace lockstep::detail
