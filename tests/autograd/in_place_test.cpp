#include "autograd/custom.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

TEST(InPlace, AChangedSavedTensorIsRefusedWhateverChangedIt) {
  const std::vector<std::function<void(const Tensor&)>> changes{
      [](const Tensor& t) { t.add_(1); },
      [](const Tensor& t) { t.detach().mul_(2); },
      [](const Tensor& t) { t.reshape({2, 1}).transpose(0, 1).slice(1, 1, 2).fill_(0); },
      [](const Tensor& t) { Array(t).fill_(3); },
      [](const Tensor& t) { nn::init::normal_(t); },
  };
  for (const auto& change : changes) {
    const Tensor factor = tensor({3, 4}, {2}, {Dtype::float64});
    const Tensor loss = (leaf({1, 2}) * factor).sum();
    change(factor);
    EXPECT_ERROR(loss.backward(), "mul", "changed in place", "[2]");
  }
}

TEST(InPlace, AChangedSavedOutputOrWeightIsRefused) {
  const Tensor x = leaf({1, 2});
  EXPECT_ERROR(exp(x).add_(1).sum().backward(), "exp", "changed in place");

  const Tensor loss = (x * x).sum();
  loss.backward({.retain_graph = true});
  optim::Sgd({x}, {}).step();
  EXPECT_ERROR(loss.backward(), "mul", "changed in place");
}

TEST(InPlace, ALeafChangesOnlyUnderNoGrad) {
  const Tensor x = leaf({1, 2});
  EXPECT_ERROR(x.add_(1), "add_", "leaf");
  EXPECT_ERROR(x.slice(0, 0, 1).fill_(0), "fill_", "leaf", "view");
  EXPECT_EQ(values(x), (Values{1, 2}));
  const NoGrad unrecorded;
  EXPECT_EQ(values(x.add_(1)), (Values{2, 3}));
}

TEST(InPlace, EveryAliasFollowsAWriteThroughAnother) {
  const Code code = [](const Tensors& in) -> Tensors {
    const Tensor base = in[0].reshape({2, 3}).transpose(0, 1) * 2;
    const Tensor earlier_view = base.slice(0, 1, 3).expand({2, 2, 2});
    const Tensors rows = base.split(1);
    rows[1].mul_(in[1]);
    base.select(1, 0).add_(base.select(1, 1), 3);
    base.mul_(base);
    return {base, earlier_view, rows[0], rows[1]};
  };
  const Tensors inputs{leaf({1, 2, 3, 4, 5, 6}), leaf({0.5, -1})};
  EXPECT_NO_THROW(gradcheck(code, inputs));
  EXPECT_NO_THROW(gradgradcheck(code, inputs));
}

TEST(InPlace, APlainTensorGainsHistoryFromWhatIsCopiedIn) {
  const Tensor x = leaf({1, 2});
  const Tensor out = zeros({3, 2}, {Dtype::float64});
  const Tensor last_rows = out.slice(0, 1, 3);
  for (int row = 0; row < 3; ++row) out.select(0, row).copy_(x * row);
  last_rows.sum().backward();
  EXPECT_EQ(values(x.grad()), (Values{3, 3}));
}

TEST(InPlace, AWrittenViewsGradientPassesThroughItsBase) {
  const Tensor base = leaf({1, 2, 3}) * 1;
  const Tensor view = base.slice(0, 0, 2).mul_(2);
  EXPECT_EQ(values(grad({view.sum() + base.sum()}, {base})[0]), (Values{2, 2, 1}));
}

TEST(InPlace, AViewThatAMoveLeftBehindIsRefused) {
  nn::Linear layer(2, 2);
  const Tensor turned = layer.weight.transpose(0, 1);
  layer.to(Dtype::float64);
  EXPECT_ERROR(turned.sum(), "left behind", "[2, 2]");
}

TEST(InPlace, ARetainedGradientIsThatOfTheNewValues) {
  const Tensor y = leaf({1, 2}) * 1;
  y.retain_grad();
  (y.mul_(5) * 2).sum().backward();
  EXPECT_EQ(values(y.grad()), (Values{2, 2}));
}

TEST(InPlace, WhatCannotBeRecordedIsRefused) {
  const Code same = [](const Tensors& in) { return in; };
  const Tensor y = leaf({1, 2}) * 1;
  const Tensor alias = apply<Custom>({y}, same, same)[0];
  EXPECT_ERROR(alias.mul_(2), "mul_", "inside a Function");
  EXPECT_ERROR(y.expand({2, 2}).add_(1), "add_", "expanded");

  Tensor unrecorded_view;
  {
    const NoGrad unrecorded;
    unrecorded_view = y.slice(0, 0, 1);
  }
  EXPECT_ERROR(unrecorded_view.mul_(2), "mul_", "NoGrad");

  y.mul_(2);
  EXPECT_ERROR(alias.sum(), "Custom", "changed in place");

  const Code doubles_input = [](const Tensors& in) -> Tensors { return {in[0].mul_(2)}; };
  EXPECT_ERROR(apply<Custom>({y}, doubles_input, same), "Custom", "changed in place an input");
}

}  // namespace
}  // namespace lockstep::test
