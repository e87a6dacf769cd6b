#include "autograd/custom.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using Wrap = std::function<Tensors(const Code&, const Tensors&)>;

const Wrap plainly = [](const Code& code, const Tensors& inputs) { return code(inputs); };

/// Draws from two generators, and has a buffer that its own output depends on.
struct Noisy : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor y = dropout(norm.forward(conv.forward(x)), 0.3) + randn(x.shape(), own_generator);
    level.lerp_(y.detach().mean(), 0.5);
    return gelu(y) * level.clone();
  }
  nn::Conv2d& conv = add<nn::Conv2d>("conv", 2, 2, 3, Conv2dOptions{.padding = 1});
  nn::BatchNorm2d& norm = add<nn::BatchNorm2d>("norm", 2);
  Tensor level = register_buffer("level", ones({}));
  Generator own_generator{5};
};

/// Everything that three steps of training leave behind.
std::vector<Values> train_with(const Wrap& wrap, bool input_needs_grad) {
  manual_seed(1);
  Noisy model;
  optim::Sgd optimizer(model.parameters(), {.lr = 0.1});
  const Code once = [&](const Tensors& in) -> Tensors { return {model.forward(in[0]) + in[0]}; };
  const Code twice = [&](const Tensors& in) { return wrap(once, {tanh(wrap(once, in)[0])}); };
  std::vector<Values> results;
  for (int step = 0; step < 3; ++step) {
    const Tensor x = randn({3, 2, 4, 4}, {.requires_grad = input_needs_grad});
    const Tensor loss = model.forward(wrap(twice, wrap(once, {x}))[0]).pow(2).mean();
    optimizer.zero_grad();
    loss.backward({.retain_graph = true});
    loss.backward();
    optimizer.step();
    if (input_needs_grad) results.push_back(values(x.grad()));
  }
  for (const auto& [name, array] : model.state_dict()) results.push_back(array.to_vector<double>());
  results.push_back(values(rand({2}) + rand({2}, model.own_generator)));
  return results;
}

TEST(Checkpoint, GivesTheBitsDrawsAndBuffersOfAPlainCall) {
  for (const bool input_needs_grad : {false, true}) {
    EXPECT_EQ(train_with(checkpoint, input_needs_grad), train_with(plainly, input_needs_grad));
  }
}

TEST(Checkpoint, KeepsNothingAndRunsOnceMore) {
  const Tensor x = ones({100'000}, {.requires_grad = true});
  int runs = 0;
  const Code inner = [](const Tensors& in) -> Tensors { return {sin(sin(in[0]))}; };
  const Code outer = [&](const Tensors& in) -> Tensors {
    ++runs;
    return {checkpoint(inner, {cos(in[0])})[0].sum()};
  };
  const std::size_t before = memory_stats().live_bytes;
  const Tensor loss = checkpoint(outer, {x})[0];
  EXPECT_LT(memory_stats().live_bytes, before + 1000);
  EXPECT_EQ(runs, 1);
  loss.backward();
  EXPECT_EQ(runs, 2);
  x.set_grad({});
  EXPECT_LT(memory_stats().live_bytes, before + 1000);
}

TEST(Checkpoint, ReachesCapturedTensorsOnceAndToAnyOrder) {
  const Code code = [](const Tensors& in) {
    const Tensor captured = exp(in[1]);
    const Code segment = [=](const Tensors& x) -> Tensors { return {sin(x[0] * captured), x[0]}; };
    return checkpoint(segment, {checkpoint(segment, {in[0]})[0]});
  };
  const Tensors inputs{leaf({1, 2}), leaf({0.3, 0.1})};
  EXPECT_NO_THROW(gradcheck(code, inputs));
  EXPECT_NO_THROW(gradgradcheck(code, inputs));

  int arrivals = 0;
  inputs[1].register_hook([&](const Tensor&) {
    ++arrivals;
    return Tensor();
  });
  code(inputs)[0].sum().backward();
  EXPECT_EQ(arrivals, 1);
}

TEST(Checkpoint, ASegmentMayTakeDerivativesItself) {
  const Tensor x = scalar(2);
  const Code slope = [](const Tensors& in) {
    return grad({in[0].pow(4)}, in, {.create_graph = true});
  };
  checkpoint(slope, {x})[0].backward();
  EXPECT_EQ(x.grad().item<double>(), 48);
}

TEST(Checkpoint, RefusesWhatItCannotRepeat) {
  const Tensor x = leaf({1, 2});
  const Tensor shift = ones({2});
  bool flipped = false;
  const Code segment = [&](const Tensors& in) -> Tensors {
    return {(flipped ? cos(in[0] + shift) : sin(in[0] + shift)).sum()};
  };

  const Tensor after_a_change = checkpoint(segment, {x})[0];
  shift.add_(1);
  EXPECT_ERROR(after_a_change.backward(), "checkpoint", "changed in place");

  const Tensor after_a_flip = checkpoint(segment, {x})[0];
  flipped = true;
  EXPECT_ERROR(after_a_flip.backward(), "checkpoint", "sin", "cos");

  const Tensor twice = checkpoint(segment, {x})[0];
  twice.backward();
  EXPECT_ERROR(twice.backward(), "retain_graph");
}

TEST(Checkpoint, NoticesAChangeToAnythingThatItRead) {
  const Tensor factor = full({}, 2);
  const Code by_item = [&](const Tensors& in) -> Tensors {
    return {(in[0] * factor.item<double>()).pow(2)};
  };
  const Code by_inner = [&](const Tensors& in) -> Tensors {
    return {sin(checkpoint(by_item, {in[0].detach()})[0] * in[0])};
  };
  for (const Code& segment : {by_item, by_inner}) {
    const Tensor y = checkpoint(segment, {scalar(2)})[0];
    factor.add_(5);
    EXPECT_ERROR(y.backward(), "checkpoint", "changed in place");
  }
}

TEST(Checkpoint, DoesNothingTwiceToTensorsFromOutside) {
  const Tensor w = scalar(3);
  const Tensor outside = w * 1;
  const Code writes = [&](const Tensors& in) -> Tensors { return {outside.mul_(in[0])}; };
  EXPECT_ERROR(checkpoint(writes, {scalar(2)}), "mul_", "from outside");
  const Code accumulates = [&](const Tensors& in) {
    (w * w).backward();
    return in;
  };
  EXPECT_ERROR(checkpoint(accumulates, {}), "twice", "grad()");

  const Code hooks = [&](const Tensors&) -> Tensors {
    w.register_hook([](const Tensor& grad) { return grad * 2; });
    return {w * w};
  };
  checkpoint(hooks, {})[0].backward();
  EXPECT_EQ(w.grad().item<double>(), 12);
}

TEST(Checkpoint, AFailedSecondRunLeavesBuffersAsTheyWere) {
  const Tensor calls = zeros({});
  bool fails = false;
  const Code segment = [&](const Tensors& in) -> Tensors {
    if (fails) throw Error("second run");
    calls.add_(1);
    return {exp(in[0])};
  };
  const Tensor y = checkpoint(segment, {scalar(1)})[0];
  fails = true;
  EXPECT_ERROR(y.backward(), "second run");
  EXPECT_EQ(calls.item<int>(), 1);
}

}  // namespace
}  // namespace lockstep::test
