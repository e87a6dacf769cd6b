// Functions that make new leaf tensors.
#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/array/random.h>
#include <lockstep/autograd/tensor.h>

namespace lockstep {

struct TensorOptions {
  Dtype dtype = Dtype::float32;
  Device device = {};
  bool requires_grad = false;
};

/// The dtype and the device of `model`.
TensorOptions options_like(const Tensor& model);

Tensor tensor(const std::vector<double>& values, Shape, TensorOptions = {});
Tensor full(Shape, args::Number value, TensorOptions = {});
Tensor zeros(Shape, TensorOptions = {});
Tensor ones(Shape, TensorOptions = {});
Tensor zeros_like(const Tensor&);
Tensor ones_like(const Tensor&);
Tensor full_like(const args::Operand&, args::Number value);
/// The identity matrix, as in `eye(3)` and `eye({3, 4})`.
Tensor eye(const args::Dims& size, TensorOptions = {});
/// 0 to `count` - 1, as int64.
Tensor arange(std::int64_t count, Device = {});
/// From `start` up to but without `end`. It is int64 if all three are integers, and else float32.
Tensor arange(args::Number start, args::Number end, args::Number step = 1);
Tensor arange(args::Number start, args::Number end, args::Number step, TensorOptions);
Tensor linspace(double first, double last, std::int64_t count, TensorOptions = {});
/// 10 to the power of each value of linspace().
Tensor logspace(args::Number first, args::Number last, std::int64_t count, TensorOptions = {});

/// Uniform, from 0 up to 1.
Tensor rand(Shape, TensorOptions = {});
Tensor rand(Shape, const Generator&, TensorOptions = {});
/// Standard normal.
Tensor randn(Shape, TensorOptions = {});
Tensor randn(Shape, const Generator&, TensorOptions = {});
Tensor rand_like(const args::Operand&);
Tensor randn_like(const args::Operand&);
/// int64, from `low` up to but without `high`.
Tensor randint(std::int64_t low, std::int64_t high, Shape, const Generator& = default_generator(),
               Device = {});
Tensor randperm(std::int64_t count, const Generator& = default_generator(), Device = {});

}  // namespace lockstep
