// Arithmetic on arrays: broadcasting, dtypes and checks, around the kernels.
// Each function takes the name of the op that its errors should start with.
#pragma once

#include <string_view>

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/core/dispatch.h>

namespace lockstep::detail {

/// Type promotion, as in torch.promote_types.
Dtype promote(Dtype, Dtype);

/// `source`, broadcast to the shape of `output`, and copied if it overlaps the output.
Array operand_for(std::string_view op, const Array& source, const Array& output);

/// Applies `functor` to as many operands as it takes. They broadcast and are promoted as in
/// PyTorch, and the result is laid out like the first operand that is not broadcast.
Array map(std::string_view op, Functor, const Array& a, const Array& b = {}, const Array& c = {});
/// The same, into `output`, which may be an operand.
void map_into(std::string_view op, const Array& output, Functor, const Array& a,
              const Array& b = {}, const Array& c = {});

/// Where a number for map() on this device lies. A GPU takes a scalar on "cpu" as an argument of
/// the kernel, which saves the launch that would fill it in.
inline Device device_of_numbers(Device device) {
  return device.kind() == Device::Kind::cuda ? Device() : device;
}

/// A scalar to combine with `other`. It promotes an integer `other` if it is floating-point, and
/// otherwise leaves the result's dtype alone, as a Python number does in PyTorch. It is an operand
/// for map() alone, since it lies on device_of_numbers().
Array constant_beside(const Array& other, double value);
Array constant_beside(const Array& other, std::int64_t value);

inline Array map_scalar(std::string_view op, Functor binary, const Array& a, double b) {
  return map(op, binary, a, constant_beside(a, b));
}

/// Contiguous memory with the dtype and device of `other`.
inline Array empty_beside(const Array& other, const Shape& shape) {
  return Array::empty(shape, other.dtype(), other.device());
}
/// Memory for a result of attention, with the shape of `model` apart from its `width`. Rows are
/// contiguous. It keeps the model's layout if it can, so that merging the heads needs no copy.
Array empty_heads_like(const Array& model, std::int64_t width);

/// 0 to `count` - 1, as int64.
Array iota(std::int64_t count, Device);

/// Reduces over `dims`, which must be distinct and not negative, and leaves each with size 1.
/// The result has the dtype that Kernels::reduce gives, so a sum of 16-bit floats is a float32.
Array reduce(std::string_view op, Reduce, const Array&, const Shape& dims);

/// The rounding error of one accumulator grows with the number of its terms, to 1% at a million in
/// float32. An op whose kernel would add more terms than this computes in float64 instead.
constexpr std::int64_t longest_float32_sum = 4096;

/// Keeps a float32 array accurate while kernel after kernel adds to it, by moving its values into a
/// float64 total every so often. A short sum costs nothing.
class RunningSum {
 public:
  /// Sets `sum` to zero.
  RunningSum(std::string_view op, Array sum);
  /// Call this after each addition to the array.
  void count_addition();
  /// Leaves the whole sum in the array.
  void finish() const;

 private:
  std::string_view op_;
  Array sum_;
  Array total_;
  std::int64_t additions_ = 0;
};

/// output (+)= a b, for [..., m, k] and [..., k, n] of the output's dtype. Batches broadcast.
/// With OpKernels::has_widening_gemm, 16-bit operands may have a float32 output.
void gemm_into(std::string_view op, const Array& output, const Array& a, const Array& b,
               Write = Write::overwrite);
Array gemm(std::string_view op, const Array& a, const Array& b);
/// `matrices`, broadcast to `batch`, and copied if Kernels::gemm cannot read their layout.
Array gemm_operand(const Array& matrices, const Shape& batch);

/// For floating-point `values`, and a float64 `total` of no dimensions. The squares of finite
/// values of up to 32 bits do not overflow.
void add_sum_of_squares(const char* op, const Array& total, const Array& values);

/// See Kernels::take. `index` has the shape of the result.
Array take(const char* op, const Array& source, int dim, const Array& index);
/// The transpose of take(): adds `source` into `output`, which is real or int64.
void scatter_add_into(const char* op, const Array& output, const Array& source, int dim,
                      const Array& index);

}  // namespace lockstep::detail
