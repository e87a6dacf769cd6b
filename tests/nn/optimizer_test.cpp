#include <cmath>
#include <functional>

#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/nn/clip.h>
#include <lockstep/nn/layers.h>
#include <lockstep/nn/optimizer.h>
#include <lockstep/nn/schedule.h>

#include "ops/close.h"
#include "ops/fixture.h"
#include "ops/table.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

struct RmspropOptions {
  double lr;
};

/// An optimizer as a user would write it.
class Rmsprop : public optim::Optimizer {
 public:
  Rmsprop(Tensors parameters, RmspropOptions options)
      : Optimizer(std::move(parameters), options.lr) {}
  void add_group(Tensors parameters, RmspropOptions options) {
    Optimizer::add_group(std::move(parameters), options.lr);
  }

 protected:
  void update(const Update& u) override {
    Tensor& square = u.state["square"];
    if (u.step == 1) square = zeros_like(u.parameter);
    square.lerp_(u.grad * u.grad, 0.01);
    u.parameter.add_(u.grad / (sqrt(square) + 1e-8), -u.lr);
  }
};

/// The training of optimizer_answers() in make_fixture.py. The second weight is column-major.
template <class Kind, class Options>
void expect_steps_of_pytorch(const std::string& name, Options first, Options second) {
  for (const Dtype dtype : {Dtype::float64, Dtype::float32}) {
    const auto wave = [&](std::size_t index) { return make_seed(zeros({2, 3}, {dtype}), index); };
    const Tensors weights{
        wave(0).requires_grad_(),
        zeros({3, 2}, {dtype}).transpose(0, 1).copy_(wave(1)).detach().requires_grad_()};
    Kind optimizer({weights[0]}, first);
    optimizer.add_group({weights[1]}, second);
    for (std::size_t step = 0; step < 6; ++step) {
      optimizer.zero_grad();
      ((step == 1 ? weights[0] : stack(weights)).pow(2) * wave(step)).sum().backward();
      nn::clip_grad_norm_(weights, 2.5);
      optimizer.step();
    }
    EXPECT_TRUE(are_close(stack(weights), Tensor(pytorch_answers().at("optimizer." + name)),
                          dtype == Dtype::float64 ? 1e-12 : 1e-6))
        << name;
  }
}

TEST(Optimizers, SgdMatchesPyTorch) {
  const auto expect = expect_steps_of_pytorch<optim::Sgd, optim::SgdOptions>;
  expect("sgd", {0.1}, {.lr = 0.05, .weight_decay = 0.1});
  expect("sgd_momentum", {0.1, 0.9}, {0.05, 0.5, 0.1});
  expect("sgd_nesterov", {0.1, 0.9, 0.1, true}, {0.05});
}

TEST(Optimizers, AdamAndAdamWMatchPyTorch) {
  expect_steps_of_pytorch<optim::Adam, optim::AdamOptions>("adam", {0.1},
                                                           {0.05, 0.8, 0.9, 0.01, 0.1});
  expect_steps_of_pytorch<optim::AdamW, optim::AdamWOptions>("adamw", {0.1},
                                                             {0.05, 0.8, 0.9, 0.01, 0.1});
}

TEST(Optimizers, AUsersOwnMatchesPyTorch) {
  expect_steps_of_pytorch<Rmsprop, RmspropOptions>("rmsprop", {0.1}, {0.05});
}

TEST(Optimizers, UpdateEveryElementOfLargeAnd16BitWeights) {
  for (const Dtype dtype : {Dtype::float32, Dtype::bfloat16}) {
    const Tensor weight = ones({70001}, {dtype}).requires_grad_();
    weight.sum().backward();
    optim::Sgd({weight}, {0.25, 0.9}).step();
    optim::Adam({weight}, {0.25}).step();
    EXPECT_TRUE(are_close(weight, full({70001}, 0.5), 1e-6));
  }
}

TEST(Optimizers, AStepInvalidatesTheGraphThatSavedTheWeight) {
  const Tensor weight = ones({2}).requires_grad_();
  const Tensor loss = (weight * weight).sum();
  loss.backward({.retain_graph = true});
  optim::AdamW({weight}).step();
  EXPECT_ERROR(loss.backward(), "mul");
}

TEST(Optimizers, GroupsKeepTheirProportionThroughZero) {
  optim::Sgd optimizer({ones({})}, {1.0});
  optimizer.add_group({ones({})}, {0.25});
  optimizer.set_lr(0);
  optimizer.set_lr(2);
  EXPECT_EQ(optimizer.lr(1), 0.5);
  optimizer.set_lr(1, 4);
  EXPECT_EQ(optimizer.lr(0), 2);
  optimizer.set_lr(1);
  EXPECT_EQ(optimizer.lr(1), 2);
}

TEST(Optimizers, RefuseBadArguments) {
  const Tensor weight = ones({2}).requires_grad_();
  EXPECT_ERROR(optim::Sgd({weight}, {.lr = -1}), "learning rate", "-1");
  EXPECT_ERROR(optim::Adam({weight}, {.beta2 = 1}), "Adam:", "beta2", "not 1");
  EXPECT_ERROR(optim::Sgd({weight, weight}), "parameter 1", "twice");
  EXPECT_ERROR(optim::Sgd({weight * 2}), "parameter 0", "not a leaf");
  EXPECT_ERROR(optim::Sgd({weight}).set_lr(NAN), "set_lr:", "nan");
  EXPECT_ERROR(optim::Sgd({weight}).lr(1), "no group 1");
}

TEST(Schedules, CosineWarmsUpAndFalls) {
  const optim::Schedule schedule = optim::cosine_schedule(2, 300);
  EXPECT_DOUBLE_EQ(schedule(0), 0.02);
  EXPECT_DOUBLE_EQ(schedule(99), 2);
  EXPECT_DOUBLE_EQ(schedule(199), 1.1);
  EXPECT_DOUBLE_EQ(schedule(299), 0.2);
  EXPECT_DOUBLE_EQ(schedule(1000), 0.2);
  EXPECT_DOUBLE_EQ(optim::cosine_schedule(2, 10)(9), 0.2);
  EXPECT_EQ(optim::constant_schedule(2)(1000), 2);
  EXPECT_ERROR(optim::cosine_schedule(2, -1), "cosine_schedule:", "-1");
}

TEST(Schedules, AUserCanWriteOneAndAverageTheWeights) {
  const optim::Schedule halving = [](std::int64_t step) { return std::pow(0.5, step); };
  nn::LayerNorm model(1);
  nn::LayerNorm average(1);
  optim::Sgd optimizer(model.parameters());
  for (std::int64_t step = 0; step < 2; ++step) {
    optimizer.set_lr(halving(step));
    optimizer.zero_grad();
    model.forward(ones({1})).backward();
    optimizer.step();
    const NoGrad unrecorded;
    for (std::size_t index = 0; index < 2; ++index) {
      average.parameters()[index].lerp_(model.parameters()[index], 0.5);
    }
  }
  EXPECT_TRUE(holds(cat(model.parameters()), {1, -1.5}));
  EXPECT_TRUE(holds(cat(average.parameters()), {1, -1}));
}

TEST(Clipping, ScalesEachGradientOnce) {
  // Both receive the very same gradient, which is one element expanded.
  const Tensors weights{zeros({2}).requires_grad_(), zeros({2}).requires_grad_(), zeros({2})};
  (3 * (weights[0] + weights[1]).sum()).backward();
  const auto both = [&] { return cat({weights[0].grad(), weights[1].grad()}); };
  EXPECT_TRUE(holds(nn::clip_grad_norm_(weights, 7), {6}));
  EXPECT_TRUE(holds(both(), {3, 3, 3, 3}));
  EXPECT_TRUE(holds(nn::clip_grad_norm_(weights, 2), {6}));
  EXPECT_TRUE(holds(both(), {1, 1, 1, 1}, 1e-6));
  nn::clip_grad_value_(weights, 0.25);
  EXPECT_TRUE(holds(both(), {0.25, 0.25, 0.25, 0.25}));
  EXPECT_ERROR(nn::clip_grad_norm_(weights, -1), "clip_grad_norm_:", "-1");
}

}  // namespace
}  // namespace lockstep::test
