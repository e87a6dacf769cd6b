// In-place ops.
#include <lockstep/array/core/dispatch.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;
using args::Number;

namespace {

/// Changes `target` with `kernel` if autograd has nothing to record. Otherwise it records
/// `formula`, an ordinary op on copies of the old values, and gives `target` the result and its
/// history.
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

/// A number for arithmetic in `target`. The result takes the target's dtype in any case, so the
/// number need not be rounded to 16 bits, as it would be beside a scalar.
Tensor operand_in(const char* op, const Tensor& target, Number number) {
  require_defined(op, target);
  if (!is_floating(target.dtype())) return constant_kept_whole(op, target, number);
  return full({}, number, {compute_dtype(target.dtype()), target.device()});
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

Tensor Tensor::fill_(Number value) const {
  return assign("fill_", *this, fill_value("fill_", *this, value));
}

Tensor Tensor::add_(Number value) const { return add_(operand_in("add_", *this, value)); }

Tensor Tensor::add_(const Tensor& other, Number alpha) const {
  return update(
      "add_", *this, other,
      [&](const Array& x, const Array& y) {
        if (alpha.real == 1) return map_into("add_", x, functor::Add{}, x, y);
        map_into("add_", x, functor::AddScaled{}, x, y, operand_in("add_", *this, alpha));
      },
      [&](const Tensor& x, const Tensor& y) {
        return alpha.real == 1 ? x + y : x + y * alpha.real;
      });
}

Tensor Tensor::mul_(Number value) const { return mul_(operand_in("mul_", *this, value)); }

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
        map_into("lerp_", x, functor::Lerp{}, x, y, operand_in("lerp_", *this, weight));
      },
      [&](const Tensor& x, const Tensor& y) { return lerp(x, y, weight); });
}

Tensor Tensor::clamp_(Number low, Number high) const {
  return update(
      "clamp_", *this, constant_kept_whole("clamp_", *this, low),
      [&](const Array& x, const Array& floor) {
        map_into("clamp_", x, functor::Clamp{}, x, floor,
                 constant_kept_whole("clamp_", *this, high));
      },
      [&](const Tensor& x, const Tensor& /*floor*/) { return clamp(x, low, high); });
}

Tensor Tensor::sub_(Number value) const { return sub_(operand_in("sub_", *this, value)); }

Tensor Tensor::sub_(const Tensor& other) const {
  return update(
      "sub_", *this, other,
      [](const Array& x, const Array& y) { map_into("sub_", x, functor::Sub{}, x, y); },
      [](const Tensor& x, const Tensor& y) { return x - y; });
}

Tensor Tensor::div_(Number value) const { return div_(operand_in("div_", *this, value)); }

Tensor Tensor::div_(const Tensor& other) const {
  return update(
      "div_", *this, other,
      [](const Array& x, const Array& y) { map_into("div_", x, functor::Div{}, x, y); },
      [](const Tensor& x, const Tensor& y) { return x / y; });
}

Tensor Tensor::masked_fill_(const Tensor& mask, Number value) const {
  return assign("masked_fill_", *this, masked_fill(*this, mask, value));
}

Tensor Tensor::scatter_(int dim, const Tensor& index, const Tensor& source) const {
  return assign("scatter_", *this, scatter(dim, index, source));
}

Tensor Tensor::scatter_(int dim, const Tensor& index, Number value) const {
  return assign("scatter_", *this, scatter(dim, index, value));
}

Tensor Tensor::scatter_add_(int dim, const Tensor& index, const Tensor& source) const {
  return assign("scatter_add_", *this, scatter_add(dim, index, source));
}

Tensor& Tensor::operator+=(const args::Operand& other) { return *this = add_(other); }
Tensor& Tensor::operator+=(Number value) { return *this = add_(value); }
Tensor& Tensor::operator-=(const args::Operand& other) { return *this = sub_(other); }
Tensor& Tensor::operator-=(Number value) { return *this = sub_(value); }
Tensor& Tensor::operator*=(const args::Operand& other) { return *this = mul_(other); }
Tensor& Tensor::operator*=(Number value) { return *this = mul_(value); }
Tensor& Tensor::operator/=(const args::Operand& other) { return *this = div_(other); }
Tensor& Tensor::operator/=(Number value) { return *this = div_(value); }

}  // namespace lockstep
