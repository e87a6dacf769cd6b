#include <lockstep/autograd/aliasing.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// Changes `target` with `kernel` if no history is at stake. Otherwise it records `formula`, an
/// ordinary op on copies of the old values, and gives `target` the result and its history.
template <class Kernel, class Formula>
Tensor update(const char* op, const Tensor& target, const Tensor& other, Kernel kernel,
              Formula formula) {
  require_defined(op, target);
  require_defined(op, other);
  if (!is_grad_enabled() || !is_floating(target.dtype()) ||
      !(write_needs_history(target) || other.requires_grad())) {
    kernel(array_of(target), array_of(other));
    return target;
  }
  require_rewritable(op, target);
  if (!broadcasts_to(other.shape(), target.shape())) {
    fail("{}: shape {} does not broadcast to {}", op, other.shape(), target.shape());
  }
  const bool overlaps = array_of(other).shares_memory_with(array_of(target));
  overwrite(target, formula(target.clone(), overlaps ? other.clone() : other).to(target.dtype()));
  return target;
}

Tensor assign(const char* op, const Tensor& target, const Tensor& source) {
  return update(
      op, target, source, [](const Array& x, const Array& y) { x.copy_(y); },
      [](const Tensor& x, const Tensor& y) {
        // The old values stay in the graph, with a gradient of zero.
        return where(ones({}, {Dtype::boolean, x.device()}), y.to(x.device()).to(x.dtype()), x);
      });
}

}  // namespace

Tensor Tensor::copy_(const Tensor& source) const { return assign("copy_", *this, source); }

Tensor Tensor::fill_(double value) const {
  return assign("fill_", *this, constant_kept_whole("fill_", *this, value));
}

Tensor Tensor::add_(double value) const { return add_(constant_kept_whole("add_", *this, value)); }

Tensor Tensor::add_(const Tensor& other, double alpha) const {
  return update(
      "add_", *this, other,
      [&](const Array& x, const Array& y) {
        if (alpha == 1) return map_into("add_", x, functor::Add{}, x, y);
        map_into("add_", x, functor::AddScaled{}, x, y, constant_kept_whole("add_", *this, alpha));
      },
      [&](const Tensor& x, const Tensor& y) { return alpha == 1 ? x + y : x + y * alpha; });
}

Tensor Tensor::mul_(double value) const { return mul_(constant_kept_whole("mul_", *this, value)); }

Tensor Tensor::mul_(const Tensor& other) const {
  return update(
      "mul_", *this, other,
      [](const Array& x, const Array& y) { map_into("mul_", x, functor::Mul{}, x, y); },
      [](const Tensor& x, const Tensor& y) { return x * y; });
}

Tensor Tensor::lerp_(const Tensor& end, double weight) const {
  return update(
      "lerp_", *this, end,
      [&](const Array& x, const Array& y) {
        map_into("lerp_", x, functor::Lerp{}, x, y, constant_beside(x, weight));
      },
      [&](const Tensor& x, const Tensor& y) { return lerp(x, y, weight); });
}

Tensor Tensor::clamp_(double low, double high) const {
  return update(
      "clamp_", *this, constant_kept_whole("clamp_", *this, low),
      [&](const Array& x, const Array& floor) {
        map_into("clamp_", x, functor::Clamp{}, x, floor,
                 constant_kept_whole("clamp_", *this, high));
      },
      [&](const Tensor& x, const Tensor& /*floor*/) { return clamp(x, low, high); });
}

}  // namespace lockstep
