// Subscripts, by PyTorch's rules for basic and advanced indexing.
//
// Integers, slices and new axes come first, and give a view. The tensors among the subscripts then
// broadcast together. The dimensions that they index are merged into one, so that a single list of
// places serves index_select() for reading, and index_copy() or index_add() for writing.
#include <algorithm>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;
using args::Subscript;

namespace {

constexpr const char* index_op = "index";

bool is_mask(const Tensor& subscript) { return subscript.dtype() == Dtype::boolean; }

/// How many dimensions of the indexed tensor a subscript stands for.
int dims_taken(const Subscript& subscript) {
  if (const auto* tensor = std::get_if<Tensor>(&subscript.value)) {
    require_defined(index_op, *tensor);
    return is_mask(*tensor) ? tensor->dim() : 1;
  }
  const bool takes_one = std::holds_alternative<std::int64_t>(subscript.value) ||
                         std::holds_alternative<indexing::Slice>(subscript.value);
  return takes_one ? 1 : 0;
}

/// What a list of subscripts picks from one tensor.
class Selection {
 public:
  Selection(const Tensor& whole, const std::vector<Subscript>& subscripts)
      : view_(whole), spare_dims_(whole.dim()) {
    for (const Subscript& subscript : subscripts) spare_dims_ -= dims_taken(subscript);
    if (spare_dims_ < 0)
      fail("{}: there are too many subscripts for shape {}", index_op, whole.shape());
    for (const Subscript& subscript : subscripts) {
      std::visit([this](const auto& value) { take(value); }, subscript.value);
    }
    if (!indices_.empty()) merge_indices();
  }

  Tensor read() const {
    if (indices_.empty()) return view_;
    return index_select(merged(), first_, places_.flatten()).reshape(result_shape());
  }

  void write(Tensor values, bool accumulate) const {
    const Shape shape = result_shape();
    while (values.shape().size() > shape.size() && values.size(0) == 1) values = values.squeeze(0);
    if (!broadcasts_to(values.shape(), shape)) {
      fail("index_put_: values of shape {} do not broadcast to {}", values.shape(), shape);
    }
    if (indices_.empty()) {
      accumulate ? view_.add_(values) : view_.copy_(values);
      return;
    }
    const Tensor target = merged();
    const Tensor rows = values.to(view_.device())
                            .to(view_.dtype())
                            .expand(shape)
                            .reshape(target.shape().with(first_, places_.numel()));
    const Tensor changed = accumulate ? index_add(target, first_, places_.flatten(), rows)
                                      : index_copy(target, first_, places_.flatten(), rows);
    view_.copy_(changed.reshape_as(view_));
  }

 private:
  void take(std::int64_t place) { view_ = view_.select(next_, place); }
  void take(const indexing::Slice& slice) {
    if (slice.begin != 0 || slice.end != INT64_MAX || slice.step != 1) {
      view_ = view_.slice(next_, slice.begin, slice.end, slice.step);
    }
    ++next_;
  }
  void take(indexing::NewAxis /*axis*/) { view_ = view_.unsqueeze(next_++); }
  void take(indexing::Ellipsis /*rest*/) { next_ += std::exchange(spare_dims_, 0); }

  void take(const Tensor& subscript) {
    if (!is_mask(subscript)) {
      const Tensor index = as_indices(index_op, subscript);
      return index.dim() == 0 ? take(index.item<std::int64_t>()) : add_index(from_zero(index));
    }
    if (subscript.dim() == 0) view_ = view_.unsqueeze(next_);
    const Tensor mask = subscript.dim() == 0 ? subscript.unsqueeze(0) : subscript;
    if (mask.shape() != view_.shape().slice(next_, next_ + mask.dim())) {
      fail("{}: a mask of shape {} does not fit shape {} at dimension {}", index_op, mask.shape(),
           view_.shape(), next_);
    }
    for (const Tensor& column : mask.nonzero().unbind(1)) add_index(column);
  }

  /// Each index is checked here, since one that is too large could pass for another once merged.
  Tensor from_zero(const Tensor& index) const {
    if (index.numel() == 0) return index;
    const std::int64_t size = view_.size(next_);
    const auto lowest = index.min().item<std::int64_t>();
    const auto highest = index.max().item<std::int64_t>();
    if (lowest < -size || highest >= size) {
      fail("{}: index {} is out of range for a dimension of size {}", index_op,
           highest >= size ? highest : lowest, size);
    }
    return lowest < 0 ? where(index < 0, index + size, index) : index;
  }

  void add_index(const Tensor& index) {
    indices_.push_back(index.to(view_.device()));
    indexed_dims_.push_back(next_++);
  }

  void merge_indices() {
    places_ = indices_[0];
    for (std::size_t each = 1; each < indices_.size(); ++each) {
      broadcast_shapes(index_op, places_.shape(), indices_[each].shape());
      places_ = places_ * view_.size(indexed_dims_[each]) + indices_[each];
    }
    first_ = indexed_dims_.front();
    if (indexed_dims_.back() == end() - 1) return;
    // Indexed dimensions that are not adjacent go to the front.
    first_ = 0;
    for (int each = 0; each < end(); ++each) view_ = view_.movedim(indexed_dims_[each], each);
  }

  /// The indexed dimensions are those from first_ up to this.
  int end() const { return first_ + static_cast<int>(indices_.size()); }
  Tensor merged() const { return view_.flatten(first_, end() - 1); }
  Shape result_shape() const {
    return indices_.empty() ? view_.shape()
                            : spliced(view_.shape(), first_, end(), places_.shape());
  }

  Tensor view_;
  int spare_dims_;  ///< Those that an ellipsis stands for.
  int next_ = 0;    ///< The dimension of view_ that the next subscript applies to.
  Tensors indices_;
  std::vector<int> indexed_dims_;
  Tensor places_;
  int first_ = 0;
};

}  // namespace

Tensor Tensor::index(const std::vector<Subscript>& subscripts) const {
  const Tensor result = Selection(*this, subscripts).read();
  return result.is_same(*this) ? reshape(shape()) : result;
}

// NOLINTBEGIN(readability-const-return-type): so that assigning to the result does not compile.
const Tensor Tensor::operator[](const Subscript& subscript) const { return index({subscript}); }
const Tensor Tensor::operator[](std::initializer_list<Subscript> subscripts) const {
  return index(subscripts);
}
// NOLINTEND(readability-const-return-type)

Tensor Tensor::index_put_(const std::vector<Subscript>& subscripts, const Tensor& values,
                          bool accumulate) const {
  require_defined("index_put_", values);
  Selection(*this, subscripts).write(values, accumulate);
  return *this;
}

Tensor Tensor::index_put_(const std::vector<Subscript>& subscripts, args::Number value) const {
  return index_put_(subscripts, fill_value("index_put_", *this, value));
}

}  // namespace lockstep
