#include <cmath>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/self_check.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/environment.h>

namespace lockstep::detail {
namespace {

constexpr const char* check_op = "self-check";

double length_of(const Array& values) {
  const Array squares = Array::zeros({}, Dtype::float64, values.device());
  add_sum_of_squares(check_op, squares, values);
  return std::sqrt(squares.item<double>());
}

/// It leaves room for TF32, and for 16-bit values that were rounded at other points. A wrong layout
/// or scale gives a difference of about 1.
double allowed_difference(Dtype dtype) { return size_of(dtype) == 2 ? 0.1 : 0.01; }

}  // namespace

bool SelfCheck::has_passed(const Kind& kind) const {
  const std::scoped_lock lock(mutex_);
  return passed_.contains(kind);
}

void SelfCheck::fail(std::string_view reason) {
  if (has_failed_.exchange(true)) return;
  warn(fmt::format("{} is not used, and a slower kernel takes its place: {}", name_, reason));
}

bool SelfCheck::compare(const Kind& kind, const std::vector<Array>& found,
                        const std::vector<Array>& expected) {
  for (std::size_t index = 0; index < expected.size(); ++index) {
    const Array& wanted = expected[index];
    const double length = length_of(wanted);
    if (length == 0 || !std::isfinite(length)) return false;
    const double difference =
        length_of(map(check_op, functor::Sub{}, found[index], wanted)) / length;
    if (difference <= allowed_difference(wanted.dtype())) continue;
    fail(fmt::format("a {} result of shape {} has a relative error of {:.2g}", wanted.dtype(),
                     wanted.shape(), difference));
    return false;
  }
  const std::scoped_lock lock(mutex_);
  passed_.insert(kind);
  return true;
}

}  // namespace lockstep::detail
