#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/autograd/arguments.h>

namespace lockstep {

namespace detail {
struct TensorImpl;
struct TensorAccess;
}  // namespace detail

class Function;
class Tensor;
using Tensors = std::vector<Tensor>;

struct BackwardOptions {
  bool retain_graph = false;
  bool create_graph = false;  ///< Implies retain_graph.
};

/// Removes a hook when asked to. Dropping the handle leaves the hook in place.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remover) : remover_(std::move(remover)) {}
  void remove() const {
    if (remover_) remover_();
  }

 private:
  std::function<void()> remover_;
};

/// An Array that records its history. Copies are handles to the same tensor.
/// Names and meanings follow PyTorch; the other ops are in ops.h.
class Tensor {
 public:
  Tensor() = default;  ///< Undefined.
  explicit Tensor(Array);
  operator Array() const;

  bool defined() const { return impl_ != nullptr; }
  /// Whether both are handles to one tensor.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }
  Shape shape() const { return array().shape(); }
  int dim() const { return array().dim(); }
  std::int64_t size(int dim) const { return array().size(dim); }
  std::int64_t numel() const { return array().numel(); }
  Dtype dtype() const { return array().dtype(); }
  Device device() const { return array().device(); }
  template <class T>
  T item() const {
    return array().item<T>();
  }
  template <class T>
  std::vector<T> to_vector() const {
    return array().to_vector<T>();
  }

  // History
  bool requires_grad() const;
  Tensor requires_grad_(bool = true) const;
  bool is_leaf() const;
  /// Undefined until a gradient arrives, and again after zero_grad(), which may reuse its memory.
  Tensor grad() const;
  void set_grad(const Tensor&) const;
  void retain_grad() const;
  std::shared_ptr<Function> grad_fn() const;
  Tensor detach() const;
  void backward(BackwardOptions = {}) const;
  void backward(const Tensor& gradient, BackwardOptions = {}) const;
  /// The hook returns a replacement for the gradient, or an undefined tensor to keep it.
  HookHandle register_hook(std::function<Tensor(const Tensor&)>) const;

  // Copies. All but clone() return the tensor itself if it is already as asked.
  Tensor to(Device) const;
  Tensor to(Dtype) const;
  Tensor contiguous() const;
  Tensor clone() const;

  // Views
  Tensor reshape(Shape) const;  ///< One size may be -1. Copies where no view can do it.
  /// As reshape(), but it fails rather than copies, so a write through it always arrives.
  Tensor view(Shape) const;
  Tensor flatten(int first = 0, int last = -1) const;
  Tensor squeeze(int dim) const;
  Tensor unsqueeze(int dim) const;
  Tensor permute(Shape dims) const;
  Tensor transpose(int, int) const;
  Tensor expand(Shape) const;
  Tensor slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step = 1) const;
  Tensor select(int dim, std::int64_t index) const;
  /// Parts of `size`, of which the last may be shorter.
  Tensors split(std::int64_t size, int dim = 0) const;
  Tensors split_with_sizes(const std::vector<std::int64_t>& sizes, int dim = 0) const;

  // Reductions, over everything or over chosen dimensions
  Tensor sum() const;
  Tensor sum(const args::Dims&, bool keepdim = false) const;
  Tensor mean() const;
  Tensor mean(const args::Dims&, bool keepdim = false) const;
  Tensor var() const;
  Tensor var(const args::Dims&, bool keepdim = false, double correction = 1) const;
  /// The values alone, as from PyTorch's amax and amin. Equal extremes share the gradient.
  Tensor max() const;
  Tensor max(const args::Dims&, bool keepdim = false) const;
  Tensor min() const;
  Tensor min(const args::Dims&, bool keepdim = false) const;
  Tensor argmax() const;
  Tensor argmax(int dim, bool keepdim = false) const;
  Tensor argmin() const;
  Tensor argmin(int dim, bool keepdim = false) const;
  Tensor logsumexp(const args::Dims&, bool keepdim = false) const;

  Tensor pow(args::Number) const;

  // In place, through any view, and recorded like any other op
  Tensor add_(args::Number) const;
  Tensor add_(const Tensor&, args::Number alpha = 1) const;
  Tensor mul_(args::Number) const;
  Tensor mul_(const Tensor&) const;
  Tensor lerp_(const Tensor& end, double weight) const;
  Tensor clamp_(args::Number low, args::Number high) const;
  Tensor fill_(args::Number) const;
  Tensor copy_(const Tensor&) const;

 private:
  friend detail::TensorAccess;
  const Array& array() const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

/// As in "tensor([1, 2], shape=[2], float32, grad_fn=mul)".
std::string to_string(const Tensor&);
std::ostream& operator<<(std::ostream&, const Tensor&);

}  // namespace lockstep
