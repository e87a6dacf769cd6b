#include <algorithm>
#include <optional>
#include <span>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>

namespace lockstep::detail {
namespace {

using Operands = std::span<const Array* const>;

int category(Dtype dtype) {
  if (dtype == Dtype::boolean) return 0;
  return is_floating(dtype) ? 2 : 1;
}

/// As in PyTorch, a scalar operand promotes the others only if its category is higher: boolean,
/// then integer, then floating-point.
Dtype common_dtype(std::string_view op, Functor chosen, Operands operands) {
  for (const Array* operand : operands) require_defined(op, *operand);
  const bool has_condition = chosen.index == Functor(functor::Where{}).index;
  std::optional<Dtype> of_arrays;
  Dtype of_numbers = Dtype::boolean;
  for (const Array* operand : operands.subspan(has_condition ? 1 : 0)) {
    if (operand->dim() == 0) {
      of_numbers = promote(of_numbers, operand->dtype());
    } else {
      of_arrays = promote(of_arrays.value_or(Dtype::boolean), operand->dtype());
    }
  }
  const Dtype common =
      of_arrays && category(*of_arrays) >= category(of_numbers) ? *of_arrays : of_numbers;
  return chosen.domain == Domain::reals && !is_floating(common) ? Dtype::float32 : common;
}

Dtype result_dtype(Functor chosen, Dtype common) {
  return chosen.domain == Domain::predicate ? Dtype::boolean : common;
}

/// As in PyTorch, a scalar on "cpu" may be combined with arrays on any device.
bool is_number_for(Device device, const Array& operand) {
  return operand.dim() == 0 && operand.device() == Device() && device != Device();
}

void launch_map(std::string_view op, Functor chosen, Dtype common, Operands operands,
                const Array& output) {
  // Kernels compare 16-bit floats as float32, so the other side is first rounded as they were.
  // Otherwise a bfloat16 that was made from 0.1 would not equal 0.1.
  const bool rounds = chosen.domain == Domain::predicate && size_of(common) == 2;
  std::array<Array, 3> arrays;
  std::array<Array, 3> numbers;
  for (std::size_t index = 0; index < operands.size(); ++index) {
    const Array& operand = *operands[index];
    if (!is_number_for(output.device(), operand)) {
      arrays[index] = operand_for(op, rounds ? operand.to(common) : operand, output);
      continue;
    }
    note_read(operand);
    const Array number =
        (rounds ? operand.to(common) : operand).to(device_of_numbers(output.device()));
    if (number.device() == Device()) {
      numbers[index] = number;
    } else {
      arrays[index] = operand_for(op, number, output);
    }
  }
  const Dtype compute = compute_dtype(common);
  if (std::ranges::none_of(numbers, &Array::defined)) {
    return launch(op, &Kernels::map, chosen, compute, arrays[0], arrays[1], arrays[2],
                  Output(output));
  }
  // The numbers bypass launch(), which would refuse arrays on two devices.
  const auto with_numbers = [=](const Array& a, const Array& b, const Array& c, const Output& to) {
    backend_of(to.device())
        .kernels()
        .map(chosen, compute, a.defined() ? a : numbers[0], b.defined() ? b : numbers[1],
             c.defined() ? c : numbers[2], to);
  };
  launch(op, with_numbers, arrays[0], arrays[1], arrays[2], Output(output));
}

bool may_overlap(const Array& a, const Array& b) {
  const auto end = [](const Array& array) {
    return array.data<std::byte>() +
           extent(array.shape(), array.strides()) * size_of(array.dtype());
  };
  return std::less()(a.data<std::byte>(), end(b)) && std::less()(b.data<std::byte>(), end(a));
}

/// Whether the matrices are row-major with a leading dimension, as BLAS wants them.
bool has_plain_rows(const Array& matrices) {
  return (matrices.size(-1) == 1 || matrices.stride(-1) == 1) &&
         (matrices.size(-2) == 1 || matrices.stride(-2) >= matrices.size(-1));
}

Dtype reduced_dtype(Reduce kind, Dtype input) {
  if (kind == Reduce::argmax || kind == Reduce::argmin) return Dtype::int64;
  if (kind == Reduce::sum_of_squares || kind == Reduce::squared_deviations) return Dtype::float64;
  return compute_dtype(input);
}

}  // namespace

Dtype promote(Dtype a, Dtype b) {
  const auto [narrow, wide] = std::minmax(a, b);
  return narrow == Dtype::float16 && wide == Dtype::bfloat16 ? Dtype::float32 : wide;
}

Array operand_for(std::string_view op, const Array& source, const Array& output) {
  if (!broadcasts_to(source.shape(), output.shape())) {
    fail("{}: shape {} does not broadcast to {}", op, source.shape(), output.shape());
  }
  Array expanded = source.expand(output.shape());
  const bool in_step = expanded.data() == output.data() && expanded.strides() == output.strides() &&
                       size_of(source.dtype()) == size_of(output.dtype());
  if (in_step || !may_overlap(source, output)) return expanded;
  return source.clone().expand(output.shape());
}

Array map(std::string_view op, Functor chosen, const Array& a, const Array& b, const Array& c) {
  const std::array given{&a, &b, &c};
  const Operands operands = std::span(given).first(chosen.arity);
  const Dtype common = common_dtype(op, chosen, operands);
  Shape shape = a.shape();
  for (const Array* operand : operands) shape = broadcast_shapes(op, shape, operand->shape());

  Device device = a.device();
  for (const Array* operand : operands) {
    if (device == Device()) device = operand->device();
  }

  const auto model = std::ranges::find_if(operands, [&](const Array* operand) {
    return operand->shape() == shape && operand->device() == device &&
           !repeats_elements(shape, operand->strides());
  });
  const Dtype dtype = result_dtype(chosen, common);
  Array result =
      model != operands.end() ? empty_like(**model, dtype) : Array::empty(shape, dtype, device);
  launch_map(op, chosen, common, operands, result);
  return result;
}

void map_into(std::string_view op, const Array& output, Functor chosen, const Array& a,
              const Array& b, const Array& c) {
  require_distinct_elements(op, output);
  const std::array given{&a, &b, &c};
  const Operands operands = std::span(given).first(chosen.arity);
  const Dtype common = common_dtype(op, chosen, operands);
  if (category(result_dtype(chosen, common)) > category(output.dtype())) {
    fail("{}: a result of {} cannot be stored as {}", op, common, output.dtype());
  }
  launch_map(op, chosen, common, operands, output);
}

Array constant_beside(const Array& other, double value) {
  const Device device = device_of_numbers(other.device());
  if (!is_floating(other.dtype())) return Array::full({}, value, Dtype::float32, device);
  // Between two scalars the wider dtype wins, so a scalar `other` must be matched.
  const Dtype dtype = other.dim() == 0 ? other.dtype() : compute_dtype(other.dtype());
  return Array::full({}, value, dtype, device);
}

Array constant_beside(const Array& other, std::int64_t value) {
  if (is_floating(other.dtype())) return constant_beside(other, static_cast<double>(value));
  Array number = Array::from_vector(std::vector{value}, {});
  if (other.dim() == 0 && other.dtype() != Dtype::boolean) {
    const Array narrow = number.to(other.dtype());
    if (narrow.item<std::int64_t>() == value) number = narrow;
  }
  return number.to(device_of_numbers(other.device()));
}

Array iota(std::int64_t count, Device device) {
  Array result = Array::empty({count}, Dtype::int64, device);
  launch("arange", &Kernels::iota, Output(result));
  return result;
}

Array reduce(std::string_view op, Reduce kind, const Array& input, const Shape& dims) {
  const auto is_reduced = [&](std::int64_t dim) { return std::ranges::count(dims, dim) > 0; };
  const bool finds_index = kind == Reduce::argmax || kind == Reduce::argmin;
  Shape shape = input.shape();
  std::int64_t length = 1;
  for (const std::int64_t dim : dims) length *= std::exchange(shape[dim], 1);
  if (length == 0 && (finds_index || kind == Reduce::max || kind == Reduce::min)) {
    fail("{}: dimensions {} of shape {} hold no elements", op, dims, input.shape());
  }

  // The kernel wants [outer, n, inner]. Taking the dimensions as they lie in memory and gathering
  // the reduced ones around the last of them often needs no copy.
  Shape order = memory_order(finds_index ? contiguous_strides(input.shape()) : input.strides());
  auto* inner_dims = order.end();
  while (inner_dims != order.begin() && !is_reduced(inner_dims[-1])) --inner_dims;
  std::stable_partition(order.begin(), inner_dims, std::not_fn(is_reduced));
  Shape ordered_shape;
  for (const std::int64_t dim : order) ordered_shape.push_back(shape[dim]);
  const auto split = static_cast<std::size_t>(inner_dims - order.begin());
  const std::int64_t outer = ordered_shape.slice(0, split).numel();
  const std::int64_t inner = ordered_shape.slice(split, order.size()).numel();

  const Array source = input.permute(order).contiguous();
  const Array result =
      Array::empty(ordered_shape, reduced_dtype(kind, input.dtype()), input.device());
  launch(op, &Kernels::reduce, kind, source.reshape({outer, length, inner}), Output(result));
  return result.permute(inverse_permutation(order));
}

RunningSum::RunningSum(std::string_view op, Array sum) : op_(op), sum_(std::move(sum)) {
  sum_.fill_(0);
}

void RunningSum::count_addition() {
  constexpr std::int64_t additions_in_float32 = 128;
  if (sum_.dtype() != Dtype::float32 || ++additions_ % additions_in_float32 != 0) return;
  if (total_.defined()) {
    map_into(op_, total_, functor::Add{}, total_, sum_);
  } else {
    total_ = sum_.to(Dtype::float64);
  }
  sum_.fill_(0);
}

void RunningSum::finish() const {
  if (total_.defined()) map_into(op_, sum_, functor::Add{}, total_, sum_);
}

Array gemm_operand(const Array& matrices, const Shape& batch) {
  Array ready = matrices;
  if (!has_plain_rows(ready) && !has_plain_rows(ready.transpose(-1, -2))) {
    ready = ready.contiguous();
  }
  return ready.expand(with_matrix(batch, matrices.size(-2), matrices.size(-1)));
}

void gemm_into(std::string_view op, const Array& output, const Array& a, const Array& b,
               Write write) {
  const bool fits_output =
      a.dtype() == output.dtype() || (compute_dtype(a.dtype()) == output.dtype() &&
                                      backend_of(output.device()).op_kernels().has_widening_gemm);
  if (!is_floating(a.dtype()) || a.dtype() != b.dtype() || !fits_output) {
    fail("{}: needs operands of one floating-point dtype, not {} and {}", op, a.dtype(), b.dtype());
  }
  const bool direct = has_plain_rows(output);
  const Array product = direct ? output : empty_beside(output, output.shape());
  if (!direct && write == Write::accumulate) product.copy_(output);
  const Shape batch = batch_of(output.shape());
  launch(op, &Kernels::gemm, gemm_operand(a, batch), gemm_operand(b, batch), write,
         Output(product));
  if (!direct) output.copy_(product);
}

Array gemm(std::string_view op, const Array& a, const Array& b) {
  if (a.size(-1) != b.size(-2)) {
    fail("{}: shapes {} and {} cannot be multiplied", op, a.shape(), b.shape());
  }
  const Shape batch = broadcast_shapes(op, batch_of(a.shape()), batch_of(b.shape()));
  Array result = Array::empty(with_matrix(batch, a.size(-2), b.size(-1)), a.dtype(), a.device());
  gemm_into(op, result, a, b);
  return result;
}

void add_sum_of_squares(const char* op, const Array& total, const Array& values) {
  dispatch(op, &OpKernels::add_sum_of_squares, values.contiguous().reshape({values.numel()}),
           Output(total));
}

Array take(const char* op, const Array& source, int dim, const Array& index) {
  Array result = Array::empty(index.shape(), source.dtype(), source.device());
  launch(op, &Kernels::take, op, source, dim, index, Output(result));
  return result;
}

void scatter_add_into(const char* op, const Array& output, const Array& source, int dim,
                      const Array& index) {
  dispatch(op, &OpKernels::scatter_add, source, dim, index, Output(output));
}

}  // namespace lockstep::detail
