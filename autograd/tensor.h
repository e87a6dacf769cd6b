#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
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

namespace args {
struct Operand;
struct Subscript;
}  // namespace args

enum class ScatterReduction { sum, mean, prod, amax, amin };

struct BackwardOptions;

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
  struct WithIndices;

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
  void backward() const;
  void backward(BackwardOptions) const;
  void backward(const Tensor& gradient) const;
  void backward(const Tensor& gradient, BackwardOptions) const;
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
  /// At most `count` parts of one size, of which the last may be shorter.
  Tensors chunk(std::int64_t count, int dim = 0) const;
  Tensors unbind(int dim = 0) const;
  Tensor narrow(int dim, std::int64_t begin, std::int64_t length) const;
  Tensor squeeze() const;
  Tensor unflatten(int dim, Shape) const;
  Tensor movedim(int from, int to) const;
  Tensor t() const;  ///< For at most two dimensions.
  Tensor diagonal(std::int64_t offset = 0, int first = 0, int second = 1) const;
  Tensor view_as(const Tensor& other) const { return view(other.shape()); }
  Tensor reshape_as(const Tensor& other) const { return reshape(other.shape()); }
  Tensor expand_as(const Tensor& other) const { return expand(other.shape()); }

  // Subscripts, as in `x[mask]` and `x[{Slice(), Slice(2, 5)}]`. subscript.h lists their kinds.
  // The result is a view, unless a subscript is a tensor. It is const so that `x[mask] = y`, which
  // would only change a temporary, does not compile. index_put_() assigns.
  const Tensor operator[](const args::Subscript&) const;
  const Tensor operator[](std::initializer_list<args::Subscript>) const;
  Tensor index(const std::vector<args::Subscript>&) const;

  // Rearranged copies
  Tensor flip(const args::Dims&) const;
  /// With no `dims`, it rolls the flattened tensor.
  Tensor roll(const args::Dims& shifts, const args::Dims& dims = Shape()) const;
  Tensor repeat(Shape counts) const;
  Tensor tile(Shape counts) const;  ///< As repeat(), but it takes fewer counts than dimensions.
  /// With no `dim`, these repeat the elements of the flattened tensor.
  Tensor repeat_interleave(std::int64_t count, std::optional<int> dim = {}) const;
  Tensor repeat_interleave(const Tensor& counts, std::optional<int> dim = {}) const;
  Tensor tril(std::int64_t diagonal = 0) const;
  Tensor triu(std::int64_t diagonal = 0) const;
  /// The windows along `dim`, each of which lies along a new last dimension.
  Tensor unfold(int dim, std::int64_t window, std::int64_t step) const;

  // Copies with some elements replaced. For `dim` 0, source[i][j] goes to [index[i][j]][j].
  /// Where indices repeat, the last value is kept, on every device.
  Tensor scatter(int dim, const Tensor& index, const Tensor& source) const;
  Tensor scatter(int dim, const Tensor& index, args::Number) const;
  Tensor scatter_add(int dim, const Tensor& index, const Tensor& source) const;
  Tensor scatter_reduce(int dim, const Tensor& index, const Tensor& source, ScatterReduction,
                        bool include_self = true) const;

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
  Tensor prod() const;
  Tensor prod(const args::Dims&, bool keepdim = false) const;
  Tensor std() const;
  Tensor std(const args::Dims&, bool keepdim = false, double correction = 1) const;
  /// The vector norm of order `p`, which may be 0 or infinite.
  Tensor norm(double p = 2) const;
  Tensor norm(double p, const args::Dims&, bool keepdim = false) const;
  Tensor all() const;
  Tensor all(const args::Dims&, bool keepdim = false) const;
  Tensor any() const;
  Tensor any(const args::Dims&, bool keepdim = false) const;
  Tensor count_nonzero() const;
  Tensor count_nonzero(const args::Dims&) const;
  Tensor nansum() const;
  Tensor nansum(const args::Dims&, bool keepdim = false) const;
  Tensor nanmean() const;
  Tensor nanmean(const args::Dims&, bool keepdim = false) const;
  Tensor trace() const;

  // Scans
  Tensor cumsum(int dim) const;
  Tensor cumprod(int dim) const;
  Tensor diff(int dim = -1) const;

  // Order. NaN is the largest value, and among equal values the lower index comes first.
  WithIndices max_with_indices(int dim, bool keepdim = false) const;  ///< PyTorch's max(dim).
  WithIndices min_with_indices(int dim, bool keepdim = false) const;
  WithIndices sort(int dim = -1, bool descending = false) const;
  Tensor argsort(int dim = -1, bool descending = false) const;
  WithIndices topk(std::int64_t k, int dim = -1, bool largest = true) const;
  WithIndices kthvalue(std::int64_t k, int dim = -1, bool keepdim = false) const;
  /// The lower of two middle values. It is NaN if any value is.
  Tensor median() const;
  WithIndices median(int dim, bool keepdim = false) const;
  Tensor nonzero() const;  ///< int64 [count, dimensions].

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
  Tensor sub_(args::Number) const;
  Tensor sub_(const Tensor&) const;
  Tensor div_(args::Number) const;
  Tensor div_(const Tensor&) const;
  Tensor zero_() const { return fill_(0); }
  Tensor masked_fill_(const Tensor& mask, args::Number) const;
  Tensor scatter_(int dim, const Tensor& index, const Tensor& source) const;
  Tensor scatter_(int dim, const Tensor& index, args::Number) const;
  Tensor scatter_add_(int dim, const Tensor& index, const Tensor& source) const;
  /// Python's `x[subscripts] = values`. With `accumulate` it adds, once for each repeated index.
  Tensor index_put_(const std::vector<args::Subscript>&, const Tensor& values,
                    bool accumulate = false) const;
  Tensor index_put_(const std::vector<args::Subscript>&, args::Number) const;

  // As in Python, these are add_() and its kin, so every handle to the tensor sees the change.
  Tensor& operator+=(const args::Operand&);
  Tensor& operator+=(args::Number);
  Tensor& operator-=(const args::Operand&);
  Tensor& operator-=(args::Number);
  Tensor& operator*=(const args::Operand&);
  Tensor& operator*=(args::Number);
  Tensor& operator/=(const args::Operand&);
  Tensor& operator/=(args::Number);

 private:
  friend detail::TensorAccess;
  const Array& array() const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

struct BackwardOptions {
  bool retain_graph = false;
  bool create_graph = false;  ///< Implies retain_graph.
  Tensors inputs = {};        ///< If there are any, only their `.grad` changes.
};

struct Tensor::WithIndices {
  Tensor values;
  Tensor indices;
};

/// A parameter that takes a Tensor. It does so by a conversion, so that a program's own function of
/// the same name is the better match, and calls of that stay unambiguous.
struct args::Operand : Tensor {
  Operand(const Tensor& tensor) : Tensor(tensor) {}
};

/// As in "tensor([1, 2], shape=[2], float32, grad_fn=mul)".
std::string to_string(const Tensor&);
std::ostream& operator<<(std::ostream&, const Tensor&);

}  // namespace lockstep
