// A module whose gradients are whatever a test says, on ranks that stand for several machines.
#pragma once

#include <lockstep/comm/core/segments.h>

#include "reducer/fixtures.h"

namespace lockstep::test {

struct Matrices : nn::Module {
  static constexpr Dtype float32 = Dtype::float32;
  Tensor wide = register_parameter("wide", zeros({24, 40}, {float32, home}));
  Tensor deep = register_parameter("deep", zeros({32, 3, 3, 3}, {float32, home}));
  Tensor bias = register_parameter("bias", zeros({300}, {float32, home}));
  Tensor precise = register_parameter("precise", zeros({24, 40}, float64));
};

class ReducerOnMachines : public OnEveryRank {
 public:
  /// Of full rank, and different for each rank and step.
  static Tensor gradient_on(int owner, const Tensor& parameter, int step) {
    const auto value = [&](std::int64_t i) {
      return std::sin(static_cast<double>((i * i % 1009) * (owner + 2) + (step * i)));
    };
    return Tensor(tabulate(parameter.shape(), parameter.dtype(), value).to(home));
  }
  Tensor mean_gradient(const Tensor& parameter, int step) const {
    Tensor sum = zeros(parameter.shape(), float64);
    for (int owner = 0; owner < size; ++owner) sum = sum + gradient_on(owner, parameter, step);
    return sum / size;
  }

  /// A loss whose gradients are those of gradient_on().
  Tensor loss_of(const Tensors& parameters, int step) const {
    Tensor loss = zeros({}, float64);
    for (const Tensor& each : parameters)
      loss = loss + (each * gradient_on(rank, each, step)).sum();
    return loss;
  }
  void take_step(int step) {
    model.zero_grad();
    loss_of(model.parameters(), step).backward();
  }

  /// The first and third rank share a machine.
  const Group machines = detail::duplicate_with(world, {.machine = rank == 2 ? 0 : rank});
  Matrices model;
};

}  // namespace lockstep::test
