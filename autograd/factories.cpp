#include <cmath>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/draw.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/ops.h>

namespace lockstep {
namespace {

using detail::Distribution;

Tensor leaf(const Array& values, const TensorOptions& options) {
  return Tensor(values.to(options.dtype).to(options.device)).requires_grad_(options.requires_grad);
}

Tensor standard(Distribution::Kind kind, const Shape& shape, const Generator& generator,
                const TensorOptions& options) {
  return leaf(detail::random_array({kind, 0, 1}, shape, options.dtype, options.device, generator),
              options);
}

}  // namespace

TensorOptions options_like(const Tensor& model) { return {model.dtype(), model.device()}; }

Tensor tensor(const std::vector<double>& values, Shape shape, TensorOptions options) {
  return leaf(Array::from_vector(values, shape), options);
}

Tensor full(Shape shape, args::Number value, TensorOptions options) {
  const Array values = Array::empty(shape, options.dtype, options.device);
  // From 2^53 on, a double does not hold every integer.
  if (value.is_integer && !is_floating(options.dtype) && std::abs(value.real) >= 0x1p53) {
    values.copy_(Array::from_vector(std::vector{value.integer}, {}));
  } else {
    values.fill_(value.real);
  }
  return leaf(values, options);
}

Tensor zeros(Shape shape, TensorOptions options) { return full(shape, 0, options); }
Tensor ones(Shape shape, TensorOptions options) { return full(shape, 1, options); }
Tensor zeros_like(const Tensor& model) { return zeros(model.shape(), options_like(model)); }
Tensor ones_like(const Tensor& model) { return ones(model.shape(), options_like(model)); }

Tensor full_like(const args::Operand& model, args::Number value) {
  return full(model.shape(), value, options_like(model));
}

Tensor eye(const args::Dims& size, TensorOptions options) {
  const Shape& sizes = size.list;
  if (sizes.empty() || sizes.size() > 2) detail::fail("eye: {} is not one size or two", sizes);
  const Tensor matrix = zeros({sizes[0], sizes[sizes.size() - 1]}, {options.dtype, options.device});
  matrix.diagonal().fill_(1);
  return leaf(matrix, options);
}

Tensor arange(std::int64_t count, Device device) { return Tensor(detail::iota(count, device)); }

Tensor arange(args::Number start, args::Number end, args::Number step) {
  const bool is_whole = start.is_integer && end.is_integer && step.is_integer;
  return arange(start, end, step, {is_whole ? Dtype::int64 : Dtype::float32});
}

Tensor arange(args::Number start, args::Number end, args::Number step, TensorOptions options) {
  // A long double holds every int64, and the difference of any two.
  const bool is_whole = start.is_integer && end.is_integer && step.is_integer;
  const long double steps =
      is_whole ? (static_cast<long double>(end.integer) - start.integer) / step.integer
               : (end.real - start.real) / step.real;
  if (!(steps >= 0 && steps < 0x1p62) || !std::isfinite(step.real)) {
    detail::fail("arange: steps of {} do not lead from {} to {}", step.real, start.real, end.real);
  }
  const Tensor index = arange(static_cast<std::int64_t>(std::ceil(steps)), options.device);
  return leaf(index.to(is_whole ? Dtype::int64 : Dtype::float64) * step + start, options);
}

Tensor linspace(double first, double last, std::int64_t count, TensorOptions options) {
  const auto number = [&](double value) {
    return Array::full({}, value, Dtype::float64, options.device);
  };
  const auto apply = [](const detail::Functor& functor, const auto&... operands) {
    return detail::map("linspace", functor, operands...);
  };
  using namespace detail::functor;
  const Array index = detail::iota(count, options.device);
  const Array steps = number(count > 1 ? static_cast<double>(count - 1) : 1);
  if (is_floating(options.dtype)) {
    return leaf(apply(Lerp{}, number(first), number(last), apply(Div{}, index, steps)), options);
  }
  // Dividing last keeps whole values exact. One that came out just short would be truncated.
  const Array offsets = apply(Div{}, apply(Mul{}, index, number(last - first)), steps);
  return leaf(apply(Add{}, number(first), offsets), options);
}

Tensor logspace(args::Number first, args::Number last, std::int64_t count, TensorOptions options) {
  const TensorOptions wide{Dtype::float64, options.device};
  return leaf(pow(full({}, 10, wide), linspace(first.real, last.real, count, wide)), options);
}

Tensor rand_like(const args::Operand& model) { return rand(model.shape(), options_like(model)); }
Tensor randn_like(const args::Operand& model) { return randn(model.shape(), options_like(model)); }

Tensor rand(Shape shape, TensorOptions options) {
  return rand(shape, default_generator(), options);
}

Tensor rand(Shape shape, const Generator& generator, TensorOptions options) {
  return standard(Distribution::Kind::uniform, shape, generator, options);
}

Tensor randn(Shape shape, TensorOptions options) {
  return randn(shape, default_generator(), options);
}

Tensor randn(Shape shape, const Generator& generator, TensorOptions options) {
  return standard(Distribution::Kind::normal, shape, generator, options);
}

Tensor randint(std::int64_t low, std::int64_t high, Shape shape, const Generator& generator,
               Device device) {
  return Tensor(detail::random_integers(low, high, shape, device, generator));
}

Tensor randperm(std::int64_t count, const Generator& generator, Device device) {
  return Tensor(detail::random_permutation(count, generator).to(device));
}

}  // namespace lockstep
