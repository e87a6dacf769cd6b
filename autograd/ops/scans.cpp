// Prefix sums and products, and differences.
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// Sums of 16-bit floats are rounded once, and those of integers stay int64.
Tensor as_scan_of(const Tensor& input, const Tensor& wide) {
  return is_floating(input.dtype()) ? wide.to(input.dtype()) : wide;
}

}  // namespace

Tensor Tensor::cumsum(int dim) const {
  dim = wrap_dim("cumsum", dim, shape());
  const auto scan = [=](const Array& x) {
    return dispatch("cumsum", &OpKernels::cumsum, x.transpose(dim, -1)).transpose(dim, -1);
  };
  const auto from_the_end = [=](const Tensor& grad, const Spec&) {
    return grad.flip(dim).cumsum(dim).flip(dim);
  };
  return as_scan_of(*this, linear_map("cumsum", widened(*this), scan, from_the_end));
}

// The Hillis-Steele scan: each round doubles the number of factors that an element holds. It only
// multiplies, so its derivatives are right where a factor is 0.
Tensor Tensor::cumprod(int dim) const {
  dim = wrap_dim("cumprod", dim, shape());
  Tensor x = widened(*this);
  for (std::int64_t held = 1; held < size(dim); held *= 2) {
    x = cat({x.slice(dim, 0, held), x.slice(dim, held, size(dim)) * x.slice(dim, 0, -held)}, dim);
  }
  return as_scan_of(*this, unshared(x, *this));
}

Tensor Tensor::diff(int dim) const {
  dim = wrap_dim("diff", dim, shape());
  const Tensor later = slice(dim, 1, size(dim));
  const Tensor earlier = slice(dim, 0, -1);
  return dtype() == Dtype::boolean ? later != earlier : later - earlier;
}

}  // namespace lockstep
