// Every row of the table of ops, on a device.
#include <cmath>

#include <lockstep/lockstep.h>

#include "cuda/like_cpu.h"
#include "ops/table.h"

namespace lockstep::test {
namespace {

/// Gives an input, with its history, another place in memory.
using Form = Tensor (*)(const Tensor&);

Tensor packed(const Tensor& values) { return values.clone(); }

Tensor reversed_strides(const Tensor& values) {
  Shape order;
  for (int dim = values.dim(); dim-- > 0;) order.push_back(dim);
  return values.clone().permute(order).contiguous().permute(order);
}

Tensor between_nans(const Tensor& values) {
  return stack({full(values.shape(), NAN, options_like(values)), values}, -1).select(-1, 1);
}

Tensor first_row_expanded(const Tensor& values) {
  if (values.dim() == 0 || !values.requires_grad()) return values.clone();
  return values.clone().slice(0, 0, 1).expand(values.shape());
}

class DeviceOp : public testing::TestWithParam<std::size_t> {
 protected:
  static const Row& row() { return op_table()[GetParam()]; }

  /// The outputs and their gradients, and perhaps the gradients of those.
  static Tensors evaluate(const Tensors& inputs, Form form, bool second_order) {
    Tensors arguments = inputs;
    for (Tensor& argument : arguments) argument = form(argument);
    if (row().writes_first_input && form == first_row_expanded) arguments[0] = packed(inputs[0]);
    const Tensors outputs = row().call(arguments);
    Tensors results = outputs;
    std::ranges::copy(gradients(outputs, inputs), std::back_inserter(results));
    if (second_order) {
      std::ranges::copy(gradients(gradients(outputs, inputs, true), inputs),
                        std::back_inserter(results));
    }
    return results;
  }

  static void expect_like_cpu(Dtype dtype, Form form, double tolerance, bool second_order = false) {
    for (std::size_t number = 0; number < row().cases.size(); ++number) {
      const auto compute = [&](Device where) {
        return evaluate(make_inputs(row().cases[number], dtype, where), form, second_order);
      };
      EXPECT_TRUE(is_like_cpu(compute, tolerance))
          << "in case " << number << ", as " << to_string(dtype);
    }
  }
};

TEST_P(DeviceOp, MatchesTheCpuToTheSecondOrder) {
  expect_like_cpu(Dtype::float64, packed, 1e-11, true);
}

TEST_P(DeviceOp, MatchesTheCpuInEveryLayout) {
  for (const Form form : {reversed_strides, between_nans, first_row_expanded}) {
    expect_like_cpu(Dtype::float64, form, 1e-11);
  }
}

TEST_P(DeviceOp, MatchesTheCpuInNarrowDtypes) {
  expect_like_cpu(Dtype::float32, packed, 1e-5);
  expect_like_cpu(Dtype::float32, between_nans, 1e-5);
  // Two steps of the dtype, since a last bit of float32 can tip a rounding.
  expect_like_cpu(Dtype::float16, packed, 0x1p-9);
  expect_like_cpu(Dtype::bfloat16, packed, 0x1p-6);
}

INSTANTIATE_TEST_SUITE_P(DeviceTable, DeviceOp, testing::Range<std::size_t>(0, op_table().size()),
                         [](const auto& row) { return op_table()[row.param].name; });

// The model and both optimizers of examples/pinn.cpp, which has no flag for a device.
TEST(DeviceModels, APhysicsInformedNetworkLearnsAsOnTheCpu) {
  const auto losses_in = [](Dtype dtype, bool is_mixed) {
    return [=](Device where) {
      manual_seed(1);
      nn::Sequential u;
      u.append<nn::Linear>(1, 8);
      u.append<nn::Tanh>();
      u.append<nn::Linear>(8, 1);
      u.to(dtype);
      u.to(where);
      Tensors losses;
      const auto backward = [&] {
        const Autocast mixed(is_mixed);
        const Tensor x = linspace(-1, 1, 16, {dtype, where}).unsqueeze(1).requires_grad_();
        const Tensor slope = grad({u.forward(x).sum()}, {x}, {.create_graph = true})[0];
        const Tensor curvature = grad({slope.sum()}, {x}, {.create_graph = true})[0];
        Tensor loss = mse_loss(curvature, sin(3 * x.detach())) + u.forward(x[0]).pow(2).sum();
        loss.backward();
        losses.push_back(loss.detach());
        return loss;
      };
      optim::Adam adam(u.parameters(), {.lr = 1e-2});
      for (int step = 0; step < 3; ++step) {
        adam.zero_grad();
        backward();
        adam.step();
      }
      if (!is_mixed) optim::LBFGS(u.parameters(), {.max_iter = 3}).step(backward);
      return losses;
    };
  };
  EXPECT_TRUE(is_like_cpu(losses_in(Dtype::float64, false), 1e-10));
  EXPECT_TRUE(is_like_cpu(losses_in(Dtype::float32, false), 1e-4));
  EXPECT_TRUE(is_like_cpu(losses_in(Dtype::float32, true), 0x1p-6));
}

}  // namespace
}  // namespace lockstep::test
