// LibTorch's tensors as Arrays, and back, with no copy.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/array/error.h>

namespace lockstep::detail::libtorch {

inline std::optional<Dtype> dtype_for(at::ScalarType type) {
  for (const auto& [theirs, ours] : {std::pair{at::kFloat, Dtype::float32},
                                     {at::kDouble, Dtype::float64},
                                     {at::kHalf, Dtype::float16},
                                     {at::kBFloat16, Dtype::bfloat16},
                                     {at::kLong, Dtype::int64},
                                     {at::kInt, Dtype::int32},
                                     {at::kByte, Dtype::uint8},
                                     {at::kBool, Dtype::boolean}}) {
    if (type == theirs) return ours;
  }
  return std::nullopt;
}

/// Where a parameter or buffer lay when it was wrapped. Its Arrays have their dimensions in the
/// order of its memory, so a channels-last weight and its gradient are never rearranged.
class Placement {
 public:
  Placement(std::string name, at::Tensor tensor)
      : name_(std::move(name)), tensor_(std::move(tensor)) {
    if (!tensor_.is_cpu()) refuse("is on ", tensor_.device(), ", and only the CPU is supported");
    if (!dtype_for(tensor_.scalar_type())) refuse("is ", tensor_.dtype(), ", which is unsupported");
    if (tensor_.layout() != at::kStrided || !tensor_.is_non_overlapping_and_dense()) {
      refuse("is sparse, or has gaps or repeats in its memory");
    }
    if (tensor_.dim() > std::int64_t{Shape::max_size}) refuse("has too many dimensions");
    original_ = tensor_.variable_data();
    data_ = tensor_.const_data_ptr();
    order_.resize(tensor_.dim());
    std::iota(order_.begin(), order_.end(), 0);
    if (tensor_.is_contiguous()) return;
    std::ranges::stable_sort(order_, {}, [&](std::int64_t dim) { return -tensor_.stride(dim); });
  }

  const std::string& name() const { return name_; }
  /// The name, and whatever else ranks must agree on that the Array does not show.
  std::string label() const {
    return std::ranges::is_sorted(order_) ? name_
                                          : c10::str(name_, ", in order ", at::IntArrayRef(order_));
  }
  const at::Tensor& tensor() const { return tensor_; }
  Array values() const { return array_like(original_); }

  /// Copies only if `like` is laid out otherwise than this tensor.
  Array array_like(const at::Tensor& like) const {
    const auto dense = std::make_shared<at::Tensor>(like.permute(order_).contiguous());
    return Array::wrap(dense->data_ptr(), Shape(dense->sizes().vec()),
                       dtype_for(dense->scalar_type()).value(), dense);
  }
  /// `like` has this tensor's dtype, or float32 for a sum of 16-bit gradients.
  at::Tensor tensor_like(const Array& like) const {
    const auto dtype = like.dtype() == Dtype::float32 ? at::kFloat : original_.scalar_type();
    return at::from_blob(
        like.data(), original_.sizes(), original_.strides(), [like](void* /*data*/) {},
        original_.options().dtype(dtype));
  }

  void require_unmoved() const {
    if (tensor_.const_data_ptr() == data_ && tensor_.dtype() == original_.dtype() &&
        tensor_.sizes() == original_.sizes() && tensor_.strides() == original_.strides()) {
      return;
    }
    throw Error(c10::str("backward: '", name_, "' has other memory than when it was wrapped. Load ",
                         "and convert the module first, or write to it with copy_()"));
  }

 private:
  template <class... Words>
  [[noreturn]] void refuse(const Words&... words) const {
    throw Error(c10::str("DistributedDataParallel: '", name_, "' ", words...,
                         ". To keep it out, list it in DdpOptions::local"));
  }

  std::string name_;
  at::Tensor tensor_;
  at::Tensor original_;  ///< The same memory, whatever set_data() does to `tensor_`.
  const void* data_ = nullptr;
  std::vector<std::int64_t> order_;
};

}  // namespace lockstep::detail::libtorch
