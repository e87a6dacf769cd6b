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
void expect_steps_of_pytorch(const std::string& name, Options first, Options second,
                             double slack = 0) {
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
                          slack + (dtype == Dtype::float64 ? 1e-12 : 1e-6)))
        << name;
  }
}

TEST(Optimizers, SgdMatchesPyTorch) {
  const auto expect = [](const char* name, optim::SgdOptions first, optim::SgdOptions second) {
    expect_steps_of_pytorch<optim::Sgd>(name, first, second);
  };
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

TEST(Optimizers, RMSpropMatchesPyTorch) {
  expect_steps_of_pytorch<optim::RMSprop, optim::RMSpropOptions>("rmsprop", {0.1}, {0.05});
  expect_steps_of_pytorch<optim::RMSprop, optim::RMSpropOptions>(
      "rmsprop_centered", {.lr = 0.1, .momentum = 0.5, .centered = true},
      {.lr = 0.05, .alpha = 0.9, .weight_decay = 0.1});
}

TEST(Optimizers, MuonMatchesPyTorch) {
  constexpr double bfloat16_of_pytorch = 1e-2;  // The weights move by about 0.4.
  expect_steps_of_pytorch<optim::Muon, optim::MuonOptions>(
      "muon", {0.1}, {.lr = 0.05, .nesterov = false, .match_rms_adamw = true}, bfloat16_of_pytorch);
  EXPECT_ERROR(optim::Muon({ones({3}).requires_grad_()}), "Muon", "[3]");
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

void take_steps(optim::Optimizer& optimizer, int steps) {
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    for (const Tensor& weight : optimizer.parameters()) weight.sum().backward();
    optimizer.step();
  }
}

/// The gradient is exact in 16 bits, so the weight must be that of float32 training, rounded once.
template <class Kind, class Options>
void expect_steps_of_float32(Options options) {
  for (const Dtype dtype : {Dtype::bfloat16, Dtype::float16}) {
    const Tensor wide = full({3, 2}, 4).requires_grad_();
    const Tensor narrow = full({2, 3}, 4, {dtype}).transpose(0, 1).detach().requires_grad_();
    Kind before({wide, narrow}, options);
    take_steps(before, 101);
    Kind resumed({wide, narrow}, options);
    resumed.load_state_dict(before.state_dict());
    take_steps(resumed, 100);
    EXPECT_LT(wide.max().item<float>(), 3.99);
    EXPECT_EQ(narrow.dtype(), dtype);
    EXPECT_TRUE(are_close(narrow, wide.to(dtype)));
    EXPECT_TRUE(are_close(Tensor(resumed.state_dict().at("1.state.__master__")), wide));
  }
}

TEST(MasterWeights, AddUpStepsThatAreTooSmallFor16Bits) {
  expect_steps_of_float32<optim::Sgd, optim::SgdOptions>({.lr = 2e-4, .momentum = 0.5});
  expect_steps_of_float32<optim::Adam, optim::AdamOptions>({.lr = 2e-4, .weight_decay = 0.1});
  expect_steps_of_float32<optim::AdamW, optim::AdamWOptions>({.lr = 2e-4});
  expect_steps_of_float32<Rmsprop, RmspropOptions>({1e-4});
}

TEST(MasterWeights, FollowAWeightThatIsChangedBetweenSteps) {
  constexpr double lr = 1.0 / 4096;
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", ones({2}, {Dtype::bfloat16}));
  optim::Sgd optimizer({weight}, {lr});
  const auto master_after_a_step = [&] {
    take_steps(optimizer, 1);
    return Tensor(optimizer.state_dict().at("0.state.__master__"));
  };
  take_steps(optimizer, 1);
  Array(weight).slice(0, 0, 1).fill_(3);
  EXPECT_TRUE(holds(master_after_a_step(), {3 - lr, 1 - 2 * lr}));
  model.load_state_dict({{"weight", Array::full({2}, 5)}});
  EXPECT_TRUE(holds(master_after_a_step(), {5 - lr, 5 - lr}));
  EXPECT_TRUE(holds(weight, {5, 5}));

  model.to(Dtype::float32);
  take_steps(optimizer, 4096);
  model.to(Dtype::float16);
  EXPECT_TRUE(holds(master_after_a_step(), {4 - lr, 4 - lr}));
}

TEST(MasterWeights, StartFromTheWeightsIfAStateHasNone) {
  const Tensor weight = ones({1}, {Dtype::bfloat16}).requires_grad_();
  optim::Sgd optimizer({weight}, {.lr = 0.25, .momentum = 0.5});
  take_steps(optimizer, 1);
  auto state = optimizer.state_dict();
  ASSERT_EQ(state.erase("0.state.__master__"), 1);
  optimizer.load_state_dict(state);
  take_steps(optimizer, 1);
  EXPECT_TRUE(holds(weight, {1 - 0.25 - 0.375}));
}

/// Keeps master weights of its own, and updates only the parameter that it was told to.
class OwnMasters : public optim::Optimizer {
 public:
  OwnMasters(Tensors parameters, Tensor chosen)
      : Optimizer(std::move(parameters), 1.0 / 4096), chosen_(std::move(chosen)) {}

 protected:
  void update(const Update& u) override {
    if (!u.parameter.is_same(chosen_)) return;
    if (u.state.empty()) u.state["master"] = u.parameter.to(Dtype::float32);
    u.parameter.copy_(u.state.at("master").add_(u.grad, -u.lr));
  }

 private:
  Tensor chosen_;
};

TEST(MasterWeights, DoNotDisturbAnOptimizerThatKeepsItsOwn) {
  const Tensors weights{ones({1}, {Dtype::bfloat16}).requires_grad_(),
                        ones({1}, {Dtype::bfloat16}).requires_grad_()};
  OwnMasters optimizer(weights, weights[1]);
  take_steps(optimizer, 3);
  optimizer.load_state_dict(optimizer.state_dict());
  take_steps(optimizer, 125);
  EXPECT_TRUE(holds(cat(weights), {1, 1 - 128.0 / 4096}));
}

TEST(Optimizers, LeaveAnInfiniteWeightAsItIs) {
  const Tensor mask = tensor({-HUGE_VAL, HUGE_VAL}, {2}).requires_grad_();
  mask.set_grad(ones({2}));
  optim::Sgd({mask}, {.momentum = 0.9}).step();
  optim::Adam({mask}).step();
  optim::AdamW({mask}).step();
  EXPECT_EQ(mask.to_vector<float>(), (std::vector{-INFINITY, INFINITY}));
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

struct GroupRates : testing::Test {
  using Rates = std::vector<double>;

  void start(const Rates& given) {
    optimizer = optim::Sgd({ones({})}, {given[0]});
    optimizer.add_group({ones({})}, {given[1]});
    optimizer.add_group({ones({})}, {given[2]});
  }
  Rates after(double lr) {
    optimizer.set_lr(lr);
    return {optimizer.lr(0), optimizer.lr(1), optimizer.lr(2)};
  }

  optim::Sgd optimizer{{}};
};

TEST_F(GroupRates, AGroupGivenZeroStaysFrozen) {
  start({0, 1, 8});
  EXPECT_EQ(optimizer.reference_lr(), 1);
  EXPECT_EQ(after(0), (Rates{0, 0, 0}));
  EXPECT_EQ(after(2), (Rates{0, 2, 16}));
  start({1, 0, 8});
  EXPECT_EQ(after(2), (Rates{2, 0, 16}));
}

TEST_F(GroupRates, FreezingOneLeavesTheScheduleOfTheOthers) {
  start({1, 2, 8});
  optimizer.set_lr(0, 0);
  EXPECT_EQ(after(0.5), (Rates{0, 1, 4}));
  optimizer.set_lr(0, 0.5);
  EXPECT_EQ(after(1), (Rates{1, 2, 8}));
}

TEST_F(GroupRates, ZeroForAllIsAPointOnASchedule) {
  start({0, 0, 0});
  EXPECT_EQ(after(2), (Rates{2, 2, 2}));
  start({1, 2, 8});
  for (std::size_t group = 0; group < 3; ++group) optimizer.set_lr(group, 0);
  EXPECT_EQ(after(2), (Rates{2, 4, 16}));
}

TEST_F(GroupRates, ARateGivenWhileTheScheduleIsAtZeroHolds) {
  start({2, 2, 8});
  optimizer.set_lr(1e-9);
  optimizer.set_lr(0);
  optimizer.set_lr(1, 1);
  optimizer.add_group({ones({})}, {0.5});
  EXPECT_EQ(after(4), (Rates{4, 2, 16}));
  EXPECT_EQ(optimizer.lr(3), 1);

  start({2, 2, 8});
  optimizer.set_lr(0);
  optimizer.set_lr(0, 1);
  EXPECT_EQ(after(1), (Rates{1, 1, 4}));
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

TEST(Clipping, AFiniteGradientHasAFiniteNorm) {
  for (const auto& [dtype, unit] : {std::pair{Dtype::float16, 0x1p13},
                                    {Dtype::bfloat16, 0x1p100},
                                    {Dtype::float32, 0x1p100},
                                    {Dtype::float64, 0x1p1000}}) {
    for (const Device device : {Device(), Device("cpu:0")}) {
      const Tensor weight = zeros({2}, {dtype, device});
      weight.set_grad(tensor({3 * unit, 4 * unit}, {2}, {dtype, device}));
      EXPECT_EQ(nn::clip_grad_norm_({weight}, 5).item<double>(), 5 * unit) << to_string(dtype);
      EXPECT_TRUE(holds(weight.grad().to(Device()), {3, 4}, 1e-6)) << to_string(dtype);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
