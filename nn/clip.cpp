#include <algorithm>
#include <cmath>

#include <lockstep/array/core/residency.h>
#include <lockstep/autograd/ops/support.h>
#include <lockstep/nn/clip.h>

namespace lockstep::nn {
namespace {

Tensors gradients_of(const char* op, const Tensors& parameters, double limit) {
  if (!(limit >= 0)) detail::fail("{}: the limit must be at least 0, not {}", op, limit);
  Tensors gradients;
  for (const Tensor& parameter : parameters) {
    if (Tensor grad = parameter.grad(); grad.defined()) gradients.push_back(std::move(grad));
  }
  return gradients;
}

constexpr const char* clip_op = "clip_grad_norm_";

/// Readies the arrays of a multi-tensor kernel, which are all on the device of `beside`. `Use` is
/// Array for a kernel that reads them, and Output for one that writes.
template <class Use>
std::vector<Array> prepared(std::vector<Array> arrays, const Array& beside) {
  for (const Array& array : arrays) detail::prepare_launch(clip_op, Use(array), beside);
  return arrays;
}

/// This rank's parts of the gradients that are sharded over some ranks, or of those that are whole.
struct LocalParts {
  detail::Shard::Ranks* ranks;
  std::vector<Array> arrays = {};
};

std::vector<LocalParts> local_parts_of(const Tensors& gradients) {
  std::vector<LocalParts> all;
  for (const Tensor& gradient : gradients) {
    const detail::Shard* shard = detail::shard_of(detail::array_of(gradient));
    detail::Shard::Ranks* const ranks = shard != nullptr ? &shard->ranks() : nullptr;
    auto parts = std::ranges::find(all, ranks, &LocalParts::ranks);
    if (parts == all.end()) parts = all.insert(parts, {ranks});
    parts->arrays.push_back(detail::local_part(detail::array_of(gradient)));
  }
  return all;
}

/// `add_squares` adds to a sum the squares of some arrays.
template <class AddSquares>
Tensor norm_by(const Tensors& gradients, const AddSquares& add_squares) {
  Tensor total;
  for (const auto& [ranks, arrays] : local_parts_of(gradients)) {
    const Tensor squares = zeros({}, {Dtype::float64, gradients[0].device()});
    add_squares(squares, arrays);
    if (ranks != nullptr) ranks->sum_in_place(squares);
    total = total.defined() ? total + squares : squares;
  }
  return sqrt(total);
}

Tensor norm_of(const Tensors& gradients) {
  return norm_by(gradients, [](const Tensor& sum, const std::vector<Array>& arrays) {
    detail::dispatch(clip_op, &detail::OpKernels::foreach_sum_of_squares,
                     prepared<Array>(arrays, sum), detail::Output(sum));
  });
}

Tensor scaled_norm_of(const Tensors& gradients, double scale) {
  return norm_by(gradients, [scale](const Tensor& sum, const std::vector<Array>& arrays) {
    for (const Array& array : arrays) {
      detail::add_sum_of_squares(clip_op, sum, Tensor(array).to(Dtype::float64) * scale);
    }
  });
}

/// The squares are summed in float64, so only those of float64 gradients can overflow.
Tensor norm_without_overflow(const Tensors& gradients) {
  Tensor norm = norm_of(gradients);
  if (std::ranges::count(gradients, Dtype::float64, &Tensor::dtype) == 0) return norm;
  if (norm.device() == Device() && std::isfinite(norm.item<double>())) return norm;
  constexpr double scale = 0x1p-600;
  return where(isfinite(norm), norm, scaled_norm_of(gradients, scale) / scale);
}

}  // namespace

Tensor clip_grad_norm_(const Tensors& parameters, double max_norm) {
  const NoGrad unrecorded;
  const Tensors gradients = gradients_of(clip_op, parameters, max_norm);
  if (gradients.empty()) return zeros({}, {Dtype::float64});
  Tensor norm = norm_without_overflow(gradients);
  const Tensor factor = clamp(max_norm / (norm + 1e-6), 0.0, 1.0);
  // On any other device, looking at the factor would mean waiting for it.
  if (factor.device() == Device() && factor.item<double>() == 1) return norm;
  std::vector<Array> parts;
  for (const Tensor& gradient : gradients) {
    parts.push_back(detail::local_part_to_write(detail::array_of(gradient)));
  }
  detail::dispatch(clip_op, &detail::OpKernels::foreach_scale,
                   prepared<detail::Output>(parts, factor), factor);
  return norm;
}

void clip_grad_value_(const Tensors& parameters, double limit) {
  const NoGrad unrecorded;
  for (const Tensor& gradient : gradients_of("clip_grad_value_", parameters, limit)) {
    Tensor(detail::local_part_to_write(detail::array_of(gradient))).clamp_(-limit, limit);
  }
}

}  // namespace lockstep::nn
