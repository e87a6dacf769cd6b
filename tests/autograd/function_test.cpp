#include <cmath>

#include "autograd/custom.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

/// x^3, and also 3 x^2, which it saves.
struct Cube : Function {
  std::string name() const override { return "Cube"; }
  Tensors forward(const Tensors& in) override { return {in[0].pow(3), 3 * in[0].pow(2)}; }
  void setup_context(const Tensors& in, const Tensors& out) override {
    save_for_backward({in[0], out[1]});
  }
  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    return {grads[0] * saved[1] + grads[1] * 6 * saved[0]};
  }
};

TEST(Function, ASavedOutputCarriesHigherDerivatives) {
  const Tensor x = scalar(2);
  Tensor derivative = apply<Cube>({x})[0];
  for (const double expected : {12, 12, 6}) {
    derivative = grad({derivative}, {x}, {.create_graph = true})[0];
    EXPECT_EQ(derivative.item<double>(), expected);
  }
  EXPECT_NO_THROW(
      gradgradcheck([](const Tensors& in) { return apply<Cube>(in); }, {leaf({1, -2})}));
}

TEST(Function, ASavedOutputMakesNoCycle) {
  std::weak_ptr<Function> node;
  {
    const Tensors outputs = apply<Cube>({scalar(2)});
    node = outputs[0].grad_fn();
    EXPECT_EQ(node.lock()->saved_tensors()[1].grad_fn(), node.lock());
  }
  EXPECT_TRUE(node.expired());
}

TEST(Function, AnUnusedOutputGetsZeros) {
  const Tensor x = leaf({1, 2});
  apply<Cube>({x})[1].sum().backward();
  EXPECT_EQ(values(x.grad()), (Values{6, 12}));
}

struct Inquirer : Function {
  explicit Inquirer(std::vector<bool>& log) : answers(log) {}
  std::string name() const override { return "Inquirer"; }
  Tensors forward(const Tensors& in) override {
    EXPECT_FALSE(is_grad_enabled());
    answers = {needs_input_grad(0), needs_input_grad(1), needs_input_grad(2)};
    const Tensor aside = in[0].clone();
    mark_non_differentiable({aside});
    return {in[0] + in[1] + in[2], aside, arange(1)};
  }
  Tensors backward(const Tensors& grads) override {
    answers = {needs_input_grad(0), needs_input_grad(1), needs_input_grad(2)};
    EXPECT_EQ(grads.size(), 3);
    EXPECT_ERROR(save_for_backward({}), "Inquirer", "forward");
    return {grads[0], grads[0], grads[0]};
  }
  std::vector<bool>& answers;
};

TEST(Function, KnowsWhichGradientsAreNeededAndWhichOutputsHaveAny) {
  const Tensor a = scalar(1);
  std::vector<bool> answers;
  const Tensors out = apply<Inquirer>({a, scalar(2).detach(), scalar(3)}, answers);
  EXPECT_EQ(answers, (std::vector{true, false, true}));
  EXPECT_TRUE(out[0].requires_grad());
  EXPECT_FALSE(out[1].requires_grad());
  EXPECT_FALSE(out[2].requires_grad());
  grad({out[0]}, {a});
  EXPECT_EQ(answers, (std::vector{true, false, false}));
}

TEST(Function, WhatBackwardReturnsIsChecked) {
  const auto returning = [](const Tensors& wrong) {
    with_backward(leaf({1, 2}), [=](const Tensors&) { return wrong; }).sum().backward();
  };
  const Tensor right = ones({2}, {Dtype::float64});
  EXPECT_ERROR(returning({}), "Custom", "0 gradients for 1 inputs");
  EXPECT_ERROR(returning({right, right}), "Custom", "2 gradients for 1 inputs");
  EXPECT_ERROR(returning({right.sum()}), "Custom", "input 0", "shape []", "shape [2]");
  EXPECT_ERROR(returning({right.expand({3, 2})}), "Custom", "[3, 2]");
  EXPECT_ERROR(returning({ones({2})}), "Custom", "float32", "float64");
}

TEST(Function, BroadcastingIsUndoneForIt) {
  const Tensor row = leaf({1, 2});
  const Code add = [](const Tensors& in) -> Tensors { return {in[0] + in[1]}; };
  const Code pass_on = [](const Tensors& grads) -> Tensors { return {grads[0], grads[0]}; };
  apply<Custom>({row, zeros({3, 2}, {Dtype::float64})}, add, pass_on)[0].sum().backward();
  EXPECT_EQ(values(row.grad()), (Values{3, 3}));
}

TEST(Function, AnUndefinedGradientMeansNone) {
  const Tensor x = scalar(1);
  with_backward(exp(x), [](const Tensors&) { return Tensors(1); }).backward();
  EXPECT_FALSE(x.grad().defined());
}

TEST(Function, MayReturnItsInput) {
  const Tensor x = scalar(2);
  const Code same = [](const Tensors& in) { return in; };
  const Code reverse = [](const Tensors& grads) -> Tensors { return {-grads[0]}; };
  const Tensor y = apply<Custom>({x}, same, reverse)[0];
  (y * x).backward();
  EXPECT_TRUE(x.is_leaf());
  EXPECT_EQ(x.grad().item<double>(), 0);
}

struct OnceSquare : Function {
  std::string name() const override { return "OnceSquare"; }
  bool once_differentiable() const override { return true; }
  Tensors forward(const Tensors& in) override {
    save_for_backward({2 * in[0]});
    return {in[0] * in[0]};
  }
  Tensors backward(const Tensors& grads) override { return {grads[0] * saved_tensors()[0]}; }
};

TEST(Function, OnceDifferentiableRefusesASecondDerivative) {
  const Tensor x = scalar(3);
  const Tensor first = grad({apply<OnceSquare>({x})[0] + x * x}, {x}, {.create_graph = true})[0];
  EXPECT_EQ(first.item<double>(), 12);
  EXPECT_ERROR(grad({first}, {x}, {.retain_graph = true}), "OnceSquare", "twice");
  EXPECT_ERROR(first.backward(), "OnceSquare", "twice");
}

TEST(Gradcheck, FindsWrongDerivatives) {
  const auto checked = [](double slope) {
    return [=](const Tensors& in) -> Tensors {
      return {with_backward(in[0], [=](const Tensors& g) -> Tensors { return {g[0] * slope}; })};
    };
  };
  EXPECT_NO_THROW(gradcheck(checked(1), {leaf({1, 2})}));
  EXPECT_ERROR(gradcheck(checked(1.01), {leaf({1, 2})}), "gradcheck", "1.01", "input 0");
  EXPECT_ERROR(gradcheck(checked(NAN), {leaf({1, 2})}), "nan");
  EXPECT_ERROR(gradcheck(checked(1), {ones({2}, {.requires_grad = true})}), "float64");
  EXPECT_ERROR(gradcheck(checked(1), {ones({2})}), "no input requires grad");
}

TEST(Gradcheck, FindsASavedIntermediateThatSpoilsTheSecondDerivative) {
  struct Careless : OnceSquare {
    bool once_differentiable() const override { return false; }
  };
  const Code square = [](const Tensors& in) { return apply<Careless>(in); };
  EXPECT_NO_THROW(gradcheck(square, {leaf({1, 2})}));
  EXPECT_ERROR(gradgradcheck(square, {leaf({1, 2})}), "gradgradcheck", "finite differences");
}

}  // namespace
}  // namespace lockstep::test
