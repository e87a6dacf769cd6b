#pragma once

#include <any>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

namespace detail {
struct Node;
struct FunctionAccess;
Tensors run(const std::shared_ptr<Function>&, const Tensors& inputs);

void* allocate_in_arena(std::size_t bytes, std::size_t alignment);
void free_in_arena(void* block, std::size_t bytes, std::size_t alignment) noexcept;

/// Allocates in the node arena, where nodes lie in the order of recording, which makes backward
/// cache-friendly.
template <class T>
struct ArenaAllocator {
  using value_type = T;
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a hash table asks for pointers.
  static constexpr std::size_t bytes = sizeof(T);

  ArenaAllocator() = default;
  template <class Other>
  ArenaAllocator(const ArenaAllocator<Other>& /*other*/) {}
  bool operator==(const ArenaAllocator&) const = default;

  T* allocate(std::size_t count) {
    return static_cast<T*>(allocate_in_arena(count * bytes, alignof(T)));
  }
  void deallocate(T* block, std::size_t count) {
    free_in_arena(static_cast<void*>(block), count * bytes, alignof(T));
  }
};
}  // namespace detail

/// Where a gradient goes next: to `function`, as the gradient of its output number `output`.
struct Edge {
  std::shared_ptr<Function> function;  ///< Null for an input that needs no gradient.
  std::size_t output = 0;
};

/// One object is the operation, its context and its node in the graph. Built-ins are Functions too.
class Function {
 public:
  Function();
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  virtual ~Function();

  virtual std::string name() const = 0;
  virtual Tensors forward(const Tensors& inputs) = 0;  ///< Runs with recording off.
  /// One gradient for each output in (zeros for one that was not used), one for each input out.
  /// An undefined tensor stands for no gradient.
  virtual Tensors backward(const Tensors& grad_outputs) = 0;
  virtual void setup_context(const Tensors& inputs, const Tensors& outputs);  ///< After forward.
  /// Say so if backward() is not made of recorded ops on saved inputs and outputs. A second
  /// derivative is then an error, rather than wrong.
  virtual bool once_differentiable() const;
  virtual bool communicates() const;  ///< Whether backward() calls a collective.

  std::vector<Edge> next_functions() const;  ///< One for each input.
  Tensors saved_tensors() const;
  bool needs_input_grad(std::size_t input) const;

  /// Runs before backward(). It returns other gradients for the outputs, or none to keep them.
  HookHandle register_prehook(std::function<Tensors(const Tensors& grad_outputs)>);
  /// Runs after backward(). It returns other gradients for the inputs, or none to keep them.
  HookHandle register_hook(
      std::function<Tensors(const Tensors& grad_inputs, const Tensors& grad_outputs)>);

 protected:
  /// Call these from forward() or setup_context().
  void save_for_backward(Tensors);
  void mark_non_differentiable(Tensors outputs);
  /// For inputs that forward() changes in place. It must return each of them too.
  void mark_dirty(Tensors inputs);

 private:
  friend detail::FunctionAccess;
  std::unique_ptr<detail::Node> node_;
};

/// The node that stands for a leaf.
class AccumulateGrad : public Function {
 public:
  explicit AccumulateGrad(Tensor variable);

  Tensor variable() const { return variable_; }
  std::string name() const override;
  Tensors forward(const Tensors& inputs) override;
  Tensors backward(const Tensors& grad_outputs) override;

 private:
  Tensor variable_;
};

/// While one lives, each tensor that this thread's ops save for backward goes through `pack`, and
/// the graph keeps only what that returns. Backward gets the tensor from `unpack`. So activations
/// can be compressed, or moved off a GPU. The ops inside a checkpoint() save nothing, and call
/// neither.
class SavedTensorsHooks {
 public:
  using Pack = std::function<std::any(const Tensor&)>;
  using Unpack = std::function<Tensor(const std::any&)>;

  [[nodiscard]] SavedTensorsHooks(Pack, Unpack);
  SavedTensorsHooks(const SavedTensorsHooks&) = delete;
  SavedTensorsHooks& operator=(const SavedTensorsHooks&) = delete;
  ~SavedTensorsHooks();

 private:
  friend detail::FunctionAccess;
  Pack pack_;
  std::shared_ptr<const Unpack> unpack_;
  const SavedTensorsHooks* outer_;
};

/// Constructs F from `arguments`, runs it on `inputs` and records it.
template <class F, class... Arguments>
Tensors apply(const Tensors& inputs, Arguments&&... arguments) {
  return detail::run(
      std::allocate_shared<F>(detail::ArenaAllocator<F>(), std::forward<Arguments>(arguments)...),
      inputs);
}

}  // namespace lockstep
