#include <cmath>

#include "autograd/custom.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

TEST(Inspect, EdgesNameTheOutputOfTheNextFunction) {
  const Tensor a = leaf({1, 2});
  const std::vector<Edge> square = (a * a).grad_fn()->next_functions();
  ASSERT_EQ(square.size(), 2);
  EXPECT_EQ(square[0].function, square[1].function);
  EXPECT_EQ(square[0].output, 0);
  EXPECT_EQ(square[1].output, 0);
  EXPECT_TRUE(dynamic_cast<AccumulateGrad&>(*square[0].function).variable().is_same(a));

  const std::vector<Edge> mixed = (a.split(1)[1] + ones({1})).grad_fn()->next_functions();
  EXPECT_EQ(mixed[0].function->name(), "split");
  EXPECT_EQ(mixed[0].output, 1);
  EXPECT_EQ(mixed[1].function, nullptr);
}

TEST(Inspect, BuiltInsShowWhatTheySaved) {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  const Tensors factors = (a * b).grad_fn()->saved_tensors();
  ASSERT_EQ(factors.size(), 2);
  EXPECT_TRUE(factors[0].is_same(a));
  EXPECT_TRUE(factors[1].is_same(b));
  EXPECT_EQ(values(exp(a).grad_fn()->saved_tensors().at(0)), values(exp(a)));
  EXPECT_TRUE((a + b).grad_fn()->saved_tensors().empty());
}

TEST(Inspect, DotShowsShapesAndSavedBytesAndEscapesNames) {
  const Tensor a = leaf({1, 2});
  const Tensor y = apply<Custom>({a * a}, copies, copies, "say \"\\N\" &lt;\n")[0];
  EXPECT_EQ(to_dot(y), R"(digraph backward {
  node [shape=box];
  n0 [label="say \"\\N\" &amp;lt;\n\n[2] float64"];
  n0 -> n1 [label="0"];
  n1 [label="mul\n[2] float64\nsaved 32 bytes"];
  n1 -> n2 [label="0"];
  n1 -> n2 [label="0"];
  n2 [label="AccumulateGrad\n[2] float64", style=filled];
}
)");
}

TEST(Inspect, TensorsPrint) {
  const Tensor a = leaf({1, 2.5});
  EXPECT_EQ(to_string(a), "tensor([1, 2.5], shape=[2], float64, requires_grad)");
  EXPECT_EQ(to_string(a.reshape({2, 1})),
            "tensor([[1],\n        [2.5]], shape=[2, 1], float64, grad_fn=reshape)");
  EXPECT_EQ(to_string(a.grad()), "tensor(undefined)");
}

TEST(Hooks, OfATensorSeeItsWholeGradientAndCanReplaceIt) {
  const Tensor x = scalar(3);
  const Tensor y = x * 2;
  y.retain_grad();
  Values seen;
  y.register_hook([](const Tensor& grad) { return grad * 10; });
  y.register_hook([&](const Tensor& grad) {
    seen.push_back(grad.item<double>());
    return Tensor();
  });
  x.register_hook([](const Tensor& grad) { return grad + 1; });
  x.register_hook([](const Tensor& grad) { return -grad; }).remove();
  (y * y).backward();
  EXPECT_EQ(seen, Values{120});
  EXPECT_EQ(y.grad().item<double>(), 120);
  EXPECT_EQ(x.grad().item<double>(), 241);
}

TEST(Hooks, ThatWriteInPlaceDisturbNoOtherGradient) {
  const Tensor a = scalar(1);
  const Tensor b = scalar(1);
  b.register_hook([](const Tensor& grad) { return grad.mul_(5); });
  (a * 1 + b).backward();
  EXPECT_EQ(a.grad().item<double>(), 1);
  EXPECT_EQ(b.grad().item<double>(), 5);
}

TEST(Hooks, OfANodeRunAroundIt) {
  const Tensor x = scalar(3);
  const Tensor y = x * x;
  y.grad_fn()->register_prehook([](const Tensors& out) -> Tensors { return {out[0] * 2}; });
  y.grad_fn()->register_hook(
      [](const Tensors& in, const Tensors& out) -> Tensors { return {in[0] + out[0], Tensor()}; });
  y.backward();
  EXPECT_EQ(x.grad().item<double>(), 8);
}

TEST(Hooks, WhatTheyReturnIsChecked) {
  const Tensor x = scalar(3);
  x.register_hook([](const Tensor&) { return ones({2}, {Dtype::float64}); });
  EXPECT_ERROR((x * x).backward(), "register_hook", "[2]");
  const Tensor y = scalar(1) * 2;
  y.grad_fn()->register_prehook([](const Tensors&) -> Tensors { return {ones({})}; });
  EXPECT_ERROR(y.backward(), "mul", "prehook", "float32");
}

TEST(Observer, IsCalledAroundEachNodeWithItsDepth) {
  const Tensor y = apply<Reentrant>({scalar(0)}, [](const Tensor& x) { return sin(x); })[0];
  std::string log;
  {
    const BackwardObserver observer([&](const BackwardEvent& event) {
      if (event.function.name() == "AccumulateGrad") return;
      log += (event.grad_inputs != nullptr ? "-" : "+") + event.function.name() +
             std::to_string(event.depth);
    });
    y.backward({.retain_graph = true});
  }
  y.backward();
  EXPECT_EQ(log, "+Reentrant0+sin1-sin1-Reentrant0");
}

TEST(Anomaly, NamesTheOpThatMadeTheFirstNanAndItsLine) {
  const DetectAnomaly detecting;
  const Tensor x = leaf({0, 1});
  const std::string place = "inspect_test.cpp:" + std::to_string(__LINE__ + 1);
  const Tensor root = sqrt(x * 2);
  EXPECT_ERROR((root * 0).sum().backward(), "sqrt: its backward", "NaN", place);
  EXPECT_ERROR(log(x - 1), "log: its forward", "inspect_test.cpp");
  EXPECT_TRUE(std::isnan(exp(scalar(NAN)).item<double>()));
}

TEST(Anomaly, IsOffOtherwise) { EXPECT_TRUE(std::isnan(log(scalar(-1)).item<double>())); }

}  // namespace
}  // namespace lockstep::test
