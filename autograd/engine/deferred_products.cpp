#include <algorithm>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/autograd/engine/deferred_products.h>
#include <lockstep/autograd/engine/tensor_impl.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t most_deferred_terms = 256;

}  // namespace

bool DeferredProducts::pays_for(const Array& a, const Array& b) {
  // A GPU would pay for two more launches, and has the bandwidth for the pass.
  const bool is_plain =
      a.device().kind() == Device::Kind::cpu && compute_dtype(a.dtype()) == a.dtype();
  return is_plain && 4 * a.size(1) <= most_deferred_terms &&
         2 * (a.numel() + b.numel()) < a.size(0) * b.size(1);
}

DeferredProducts::DeferredProducts(const Array& a, const Array& b, std::int64_t count) {
  const std::int64_t terms = std::min(count * a.size(1), most_deferred_terms);
  columns_ = empty_beside(a, {terms, a.size(0)});
  rows_ = empty_beside(b, {terms, b.size(1)});
}

bool DeferredProducts::append(const Array& a, const Array& b) {
  const std::int64_t end = used_ + a.size(1);
  if (end > rows_.size(0)) return false;
  columns_.slice(0, used_, end).copy_(a.transpose(0, 1));
  rows_.slice(0, used_, end).copy_(b);
  used_ = end;
  return true;
}

void DeferredProducts::flush_into(Tensor& sum) {
  const Array a = columns_.slice(0, 0, used_).transpose(0, 1);
  const Array b = rows_.slice(0, 0, std::exchange(used_, 0));
  if (!sum.defined()) {
    sum = Tensor(gemm("backward", a, b));
    return;
  }
  if (!is_expendable(sum)) sum = Tensor(array_of(sum).clone());
  gemm_into("backward", array_of(sum), a, b, Write::accumulate);
}

}  // namespace lockstep::detail
