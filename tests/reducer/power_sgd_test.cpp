#include "reducer/on_machines.h"
#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

using StateDict = std::map<std::string, Array>;

class ReducerWithPowerSgd : public ReducerOnMachines {
 public:
  void SetUp() override {
    if (size == 1) GTEST_SKIP() << "one rank has no wire";
    wrap();
  }

  void wrap(DdpOptions options = {.bucket_bytes = 1}) {
    ddp.reset();
    model.zero_grad();
    options.wire = Wire::powersgd;
    ddp.emplace(model, machines, options);
  }

  /// A collective: what all ranks together have yet to send.
  Tensor unsent(const std::string& name, const Tensor& parameter) const {
    const Array error = ddp->state_dict().at("powersgd.error." + name);
    world.all_reduce(error);
    return Tensor(error.reshape(parameter.shape()).to(home));
  }

  testing::AssertionResult remembers(const StateDict& before, const std::string& prefix) const {
    int compared = 0;
    for (const auto& [name, values] : ddp->state_dict()) {
      if (!name.starts_with(prefix)) continue;
      if (auto result = same(values, before.at(name)); !result) return result << name;
      ++compared;
    }
    return testing::AssertionResult(compared > 0);
  }

  std::optional<Ddp> ddp;
};

TEST_F(ReducerWithPowerSgd, AGradientOfLowRankArrivesWholeAtAnyMagnitudeAndAfterZeros) {
  const auto outer = [&](int owner) {
    return matmul(waves({24, 1}, owner), waves({1, 40}, 2 * owner).pow(3)).to(Dtype::float32);
  };
  Tensor mean = zeros({24, 40}, float64);
  const double total = size * (size + 1) / 2.0;
  for (int owner = 0; owner < size; ++owner) mean = mean + outer(owner) * ((owner + 1) / total);
  for (const double scale : {0.0, 0x1p-90, 1.0, 0x1p90}) {
    model.zero_grad();
    ddp->backward((model.wide * (outer(rank) * scale)).sum(), rank + 1);
    EXPECT_TRUE(scale == 0 ? near(model.wide.grad(), 0)
                           : near(model.wide.grad() / scale, mean, 1e-4));
  }
}

// The definition, in float64 and on one rank: project mean + error onto the span of its product
// with the basis.
TEST_F(ReducerWithPowerSgd, AStepIsOneOfPowerIterationOnTheMean) {
  wrap({.powersgd_rank = 2});
  take_step(0);
  const Tensor basis(ddp->state_dict().at("powersgd.basis.wide").to(Dtype::float64).to(home));
  const Tensor matrix = mean_gradient(model.wide, 1) + unsent("wide", model.wide);
  take_step(1);

  Tensor rest = matrix;
  for (int k = 0; k < 2; ++k) {
    const Tensor direction = matmul(rest, basis.slice(0, k, k + 1).transpose(0, 1));
    const Tensor unit = direction / direction.pow(2).sum().pow(0.5);
    rest = rest - matmul(unit, matmul(unit.transpose(0, 1), rest));
    if (k == 1) continue;
    const Tensor found = matmul(unit.transpose(0, 1), matrix);
    const Array next = ddp->state_dict().at("powersgd.basis.wide").slice(0, 0, 1);
    EXPECT_TRUE(near(Tensor(next), found / found.pow(2).sum().pow(0.5), 1e-5));
  }
  EXPECT_TRUE(near(model.wide.grad(), matrix - rest, 1e-5));
  EXPECT_TRUE(near(unsent("wide", model.wide), rest, 1e-5));
}

TEST_F(ReducerWithPowerSgd, NothingIsLostWhateverIsUsedLateOrRebuilt) {
  model.deep.requires_grad_(false);
  wrap();
  model.deep.requires_grad_(true);  // It has no slot until the buckets are rebuilt.
  Tensor owed_wide = zeros(model.wide.shape(), float64);
  Tensor owed_deep = zeros(model.deep.shape(), float64);
  for (int step = 0; step < 6; ++step) {
    const bool all_use_wide = step % 3 == 0;
    const bool one_uses_wide = step % 3 == 1;
    Tensors used{model.deep, model.bias, model.precise};
    if (all_use_wide || (one_uses_wide && rank == last)) used.push_back(model.wide);
    model.zero_grad();
    loss_of(used, step).backward();

    ASSERT_EQ(model.wide.grad().defined(), all_use_wide || one_uses_wide);
    if (all_use_wide) owed_wide = owed_wide + mean_gradient(model.wide, step);
    if (one_uses_wide) owed_wide = owed_wide + gradient_on(last, model.wide, step) / size;
    if (model.wide.grad().defined()) owed_wide = owed_wide - model.wide.grad();
    owed_deep = owed_deep + mean_gradient(model.deep, step) - model.deep.grad();
    EXPECT_TRUE(near(unsent("wide", model.wide), owed_wide, 1e-4));
    EXPECT_TRUE(step == 0 ? near(owed_deep, owed_deep * 0, 1e-6)
                          : near(unsent("deep", model.deep), owed_deep, 1e-4));
    EXPECT_TRUE(near(model.bias.grad(), mean_gradient(model.bias, step), 1e-6));
    EXPECT_TRUE(near(model.precise.grad(), mean_gradient(model.precise, step)));
    EXPECT_TRUE(same_on_every_rank(model.deep.grad()));
  }
  EXPECT_FALSE(near(owed_deep, owed_deep * 0, 0.1)) << "nothing was compressed";
}

TEST_F(ReducerWithPowerSgd, AFrozenParameterKeepsNoMemory) {
  take_step(0);
  EXPECT_TRUE(ddp->state_dict().contains("powersgd.error.wide"));
  model.wide.requires_grad_(false);
  take_step(1);
  EXPECT_FALSE(ddp->state_dict().contains("powersgd.error.wide"));
  EXPECT_TRUE(ddp->state_dict().contains("powersgd.error.deep"));
}

TEST_F(ReducerWithPowerSgd, AStepThatIsNotFiniteOrThatFailsLeavesNoTrace) {
  take_step(0);
  const StateDict before = ddp->state_dict();
  for (const Tensor& culprit : model.parameters()) {
    for (const double bad : {not_a_number, std::numeric_limits<double>::infinity()}) {
      model.zero_grad();
      const Tensor one_element = culprit.reshape({-1}).slice(0, 5, 6).sum();
      (loss_of(model.parameters(), 1) + one_element * (rank == last ? bad : 0)).backward();
      EXPECT_FALSE(std::isfinite(culprit.grad().sum().item<double>()));
      EXPECT_TRUE(remembers(before, "powersgd."));
    }
  }
  model.zero_grad();
  const auto fail_on_one = [&] {
    if (rank == last) throw Error("no good");
  };
  EXPECT_ERROR(on_the_way_back(loss_of(model.parameters(), 1), fail_on_one).backward(), "no good");
  EXPECT_TRUE(remembers(before, "powersgd."));
  take_step(1);
  EXPECT_TRUE(ddp->gradients_are_finite());
  EXPECT_FALSE(remembers(before, "powersgd."));
}

TEST_F(ReducerWithPowerSgd, ResumesWithTheSameBits) {
  for (int step = 0; step < 2; ++step) take_step(step);
  StateDict saved = ddp->state_dict();
  for (int step = 2; step < 4; ++step) take_step(step);
  const Array expected = Array(model.wide.grad()).clone();

  wrap();
  ddp->load_state_dict(saved);
  for (int step = 2; step < 4; ++step) take_step(step);
  EXPECT_TRUE(same(model.wide.grad(), expected));

  const StateDict before = ddp->state_dict();
  if (rank == last) saved["powersgd.error.wide"] = Array::zeros({3});
  EXPECT_ERROR(ddp->load_state_dict(saved), last_rank, "powersgd.error.wide", "[3]", "[24, 40]");
  EXPECT_TRUE(remembers(before, "powersgd."));
}

TEST_F(ReducerWithPowerSgd, WithRankZerosStateOnEveryRankItsErrorCountsOnce) {
  take_step(0);
  const StateDict saved = ddp->state_dict();
  for (const auto& [name, values] : saved) world.broadcast(values, 0);
  for (const int approximation : {4, 2}) {
    wrap({.powersgd_rank = approximation});
    ddp->load_state_dict(saved);
    EXPECT_TRUE(near(unsent("wide", model.wide), Tensor(saved.at("powersgd.error.wide"))));
    if (approximation == 4) {
      EXPECT_TRUE(remembers(saved, "powersgd.basis."));
    }
    take_step(1);
    EXPECT_TRUE(same_on_every_rank(model.wide.grad()));
  }
}

}  // namespace
}  // namespace lockstep::test
