// The part of a Function that makes it a node of the graph.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/function.h>

namespace lockstep::detail {

struct CallSite;
class Recomputation;

// Containers in the node arena, which node_arena.cpp describes.
template <class T>
using ArenaVector = std::vector<T, ArenaAllocator<T>>;

template <class Key, class Value>
using ArenaMap = std::unordered_map<Key, Value, std::hash<Key>, std::equal_to<>,
                                    ArenaAllocator<std::pair<const Key, Value>>>;

/// Prefetches the node that a walk from this one towards older nodes is likely to reach soon.
void prefetch_earlier(const Function&);

/// The shape, dtype and device of a tensor, which its gradient must have too.
struct Spec {
  explicit Spec(const Tensor& tensor)
      : shape(tensor.shape()), dtype(tensor.dtype()), device(tensor.device()) {}
  bool operator==(const Spec&) const = default;
  /// Refuses a gradient that differs. `source` says where it came from.
  void check(std::string_view source, const Tensor& gradient) const;

  Shape shape;
  Dtype dtype;
  Device device;
};

std::string to_string(const Spec&);

/// What SavedTensorsHooks made of a saved tensor.
struct PackedTensor;

/// A tensor kept for backward, taken apart so that a saved output does not own its own Function.
struct SavedTensor {
  Array array;
  std::uint64_t version = 0;
  Edge edge;
  std::optional<std::size_t> own_output;
  std::shared_ptr<const PackedTensor> packed = {};  ///< In place of the array.
};

struct NodeHooks {
  std::map<std::size_t, TensorHooks> on_outputs;
  std::map<std::size_t, std::weak_ptr<TensorImpl>> retained_outputs;
  HookList<Tensors(const Tensors&)> before;
  HookList<Tensors(const Tensors&, const Tensors&)> after;
};

/// What a Function passes to save_for_backward() and the two mark_ functions during forward.
struct ForwardRequests {
  Tensors to_save;
  Tensors non_differentiable;
  Tensors dirty;
};

struct Node {
  enum class Saved {
    held,
    dropped,  ///< By a checkpoint, which will compute them again.
    freed,    ///< By a backward.
  };

  static void* operator new(std::size_t bytes) { return allocate_in_arena(bytes, alignof(Node)); }
  static void operator delete(void* node) { free_in_arena(node, sizeof(Node), alignof(Node)); }

  /// Sets `sequence` and `priority`, above those of all the nodes that its edges lead to.
  void stamp();
  NodeHooks& ensure_hooks();
  /// Recomputes the saved tensors, if a checkpoint dropped them.
  void restore_saved() const;
  void drop_saved();
  void free_saved();

  ArenaVector<Edge> edges;
  ArenaVector<Spec> outputs;
  std::uint64_t sequence = 0;  ///< Unique in the process, in the order of recording.
  std::uint64_t priority = 0;  ///< Among ready nodes, the highest runs first.
  bool is_urgent = false;      ///< It runs as soon as it is ready.
  std::weak_ptr<Function> self;
  Tensor leaf;           ///< Defined only in an AccumulateGrad.
  bool is_view = false;  ///< A built-in whose output shows its input's memory.

  ArenaVector<SavedTensor> saved;
  Saved saved_state = Saved::held;
  std::shared_ptr<Recomputation> recomputation;  ///< The checkpoint that recorded this node.

  std::unique_ptr<NodeHooks> hooks;
  std::shared_ptr<const CallSite> call_site;  ///< In anomaly mode.
  ForwardRequests* requests = nullptr;        ///< Only during forward.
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
  static const auto& pack(const SavedTensorsHooks& hooks) { return hooks.pack_; }
  static const auto& unpack(const SavedTensorsHooks& hooks) { return hooks.unpack_; }
};

inline Node& node_of(const Function& function) { return FunctionAccess::node(function); }

/// The spec of the gradient that travels along a non-null edge.
inline const Spec& spec_of(const Edge& edge) {
  return node_of(*edge.function).outputs[edge.output];
}

/// Refuses to go on if a backward has freed what `function` saved.
void require_unfreed(const Function& function);

/// Undoes broadcasting from `shape`.
Tensor sum_to(const Tensor&, const Shape& shape);

}  // namespace lockstep::detail
