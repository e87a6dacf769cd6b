// Named tensors, micro-batches, mixed precision, metrics of one's own and frozen weights.
#include <cmath>

#include <lockstep/lockstep.h>
#include <lockstep/train/logging/run_log.h>

#include "files/scratch.h"
#include "ops/close.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

/// Sample i has i + 1 rows, and some noise. A batch joins the rows of its samples.
std::shared_ptr<Dataset> ragged_rows(std::int64_t size, double noise = 0) {
  const auto sample = [=](std::int64_t index) {
    const Tensor x = sin(arange(index + 1) + index).unsqueeze(1);
    return NamedTensors{
        {"inputs", x}, {"targets", 3 * x + noise * randn_like(x)}, {"number", full({1}, index)}};
  };
  return make_sample_dataset(size, sample, [](const std::vector<NamedTensors>& samples) {
    NamedTensors joined = samples[0];
    for (const NamedTensors& next : std::span(samples).subspan(1)) {
      for (auto& [name, tensor] : joined) tensor = cat({tensor, next.at(name)});
    }
    return joined;
  });
}

struct Trained {
  std::vector<double> weights;
  MetricSums test;
  std::int64_t longest_pass = 0;
  Dtype dtype = Dtype::boolean;
};

Trained fit_ragged_rows(Options options, const Group& group) {
  manual_seed(0);
  nn::Linear model(1, 1);
  for (const Tensor& parameter : model.parameters()) nn::init::constant_(parameter, 0.5);
  DistributedDataParallel wrapper(model, group);
  optim::Sgd optimizer(model.parameters(), {.lr = options.lr = 0.3});
  options.batch_size = 10;  // The last batch has one sample.
  options.warmup_steps = 2;
  Trained trained;
  Run run(options, model, wrapper, optimizer, ragged_rows(31), group);
  run.evaluate_metrics_on(ragged_rows(2), [&](const Batch& batch) {
    return MetricSums{{"error", MetricSum::of(abs(model.forward(batch.inputs) - batch.targets))}};
  });
  run.after_evaluation([&](const MetricSums& test) { trained.test = test; });
  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const Batch& batch) {
      const Tensor outputs = model.forward(batch.inputs);
      trained.longest_pass = std::max(trained.longest_pass, batch["number"].numel());
      trained.dtype = outputs.dtype();
      return ShardLoss{mse_loss(outputs, batch.targets), static_cast<double>(outputs.numel())};
    });
    optimizer.step();
  }
  run.finish();
  trained.weights = {model.weight.item<double>(), model.bias.item<double>()};
  return trained;
}

Group this_rank_alone() { return Group::world().split(Group::world().rank()); }

TEST(TrainRealWork, MicroBatchesOfRaggedDataEqualOnePassOnOneRank) {
  const Trained whole = fit_ragged_rows({}, this_rank_alone());
  Trained cut = fit_ragged_rows({.micro_batch_size = 2}, Group::world());
  EXPECT_EQ(whole.longest_pass, 10);
  EXPECT_EQ(cut.longest_pass, 2);
  EXPECT_GT(whole.weights[0], 1.2);
  EXPECT_TRUE(test::holds(tensor(cut.weights, {2}), whole.weights, 1e-5));
  // The third rank has no sample to evaluate, and so learns the metric's name from the others.
  EXPECT_EQ(cut.test["error"].count, 3);
  const Tensor x = sin(tensor({0, 1, 2}, {3}));
  EXPECT_NEAR(cut.test["error"].sum,
              abs((cut.weights[0] - 3) * x + cut.weights[1]).sum().item<double>(), 1e-5);
}

TEST(TrainRealWork, MicroBatchesInShardsKeepTheirBits) {
  const Options options{.shards = 3, .micro_batch_size = 3};
  const Trained spread = fit_ragged_rows(options, Group::world());
  EXPECT_LE(spread.longest_pass, 3);
  EXPECT_EQ(spread.weights, fit_ragged_rows(options, this_rank_alone()).weights);
  EXPECT_TRUE(test::holds(tensor(spread.weights, {2}),
                          fit_ragged_rows({}, this_rank_alone()).weights, 1e-5));
}

TEST(TrainRealWork, MixedPrecisionComputesIn16BitsAndKeeps32) {
  const Trained mixed = fit_ragged_rows({.precision = Dtype::bfloat16}, Group::world());
  EXPECT_EQ(mixed.dtype, Dtype::bfloat16);
  EXPECT_TRUE(
      test::holds(tensor(mixed.weights, {2}), fit_ragged_rows({}, Group::world()).weights, 0.01));
  EXPECT_NE(full({}, mixed.weights[0], {Dtype::bfloat16}).item<double>(), mixed.weights[0]);
}

TEST(TrainRealWork, LoaderThreadsChangeNoDraw) {
  const SamplerOptions options{.batch_size = 6, .seed = 4, .drop_last = true};
  Loader one(ragged_rows(20, 1), options);
  Loader several(ragged_rows(20, 1), options, {}, Group::world(), 3);
  EXPECT_EQ(several.steps_per_epoch(), 3);
  EXPECT_EQ(several.position_at(4).samples, 24);
  for (const std::int64_t step : {0, 1, 2, 3, 4, 5, 6, 2, 3}) {
    const auto [inputs, targets, size] = several.load(step);
    EXPECT_EQ(size * Group::world().size(), 6);
    EXPECT_TRUE(equal(targets, one.load(step).targets));
    EXPECT_FALSE(allclose(targets, 3 * inputs));
  }
  EXPECT_ERROR(Loader(ragged_rows(5), options), "batches of 6 from 5");
}

TEST(TrainRealWork, SamplesAreStackedUnlessTheyDiffer) {
  const auto data = subset(
      make_sample_dataset(
          9, [](std::int64_t index) { return NamedTensors{{"x", full({index / 8 + 1}, index)}}; }),
      5, 9);
  EXPECT_TRUE(
      test::are_close(data->batch(std::vector<std::int64_t>{2, 0})["x"], tensor({7, 5}, {2, 1})));
  EXPECT_EQ(data->batch({})["x"].shape(), (Shape{0, 1}));
  EXPECT_ERROR(data->batch({})["y"], "no 'y'", "'x'");
  EXPECT_ERROR(data->batch(std::vector<std::int64_t>{0, 3}), "sample 8", "[2]", "collate");
  EXPECT_ERROR(data->batch(std::vector<std::int64_t>{4}), "no sample 4");
}

TEST(TrainRealWork, AStateCanLeaveOutFrozenWeights) {
  const test::Scratch scratch;
  const auto resume_and_save = [&](double base, bool changes_base) {
    nn::Linear model(256, 256);
    nn::init::constant_(model.weight.requires_grad_(false), base);
    nn::init::constant_(model.bias, 0);
    SavedState saved(scratch / "states", {}, this_rank_alone());
    saved.add_without_frozen("model", model);
    const std::int64_t step = saved.resume().value_or(0);
    model.bias.detach().add_(1);
    if (changes_base) model.weight.add_(1);
    saved.save(step + 1);
    saved.wait();
    return std::pair(model.weight.mean().item<double>(), model.bias.mean().item<double>());
  };
  EXPECT_EQ(resume_and_save(5, false), std::pair(5.0, 1.0));
  EXPECT_LT(file_size(scratch / "states/step-000000001/model.safetensors"), 2000);
  EXPECT_ERROR(resume_and_save(6, false), "frozen 'weight'", "other values");
  EXPECT_EQ(resume_and_save(5, true), std::pair(6.0, 2.0));
  EXPECT_EQ(resume_and_save(5, false), std::pair(6.0, 3.0));
  EXPECT_EQ(resume_and_save(5, false), std::pair(6.0, 4.0));
}

TEST(TrainRealWork, TheLossOfASlowStepIsKnownAtOnce) {
  detail::LossLog log(Group::world());
  for (int step = 1; step <= 3; ++step) {
    log.add(step, 1);
    log.end_step(Group::world().rank() == 0 ? 5 : 0);
    EXPECT_EQ(log.recent_loss(), step);
  }
}

TEST(TrainRealWork, LbfgsTakesOnePathOnUnevenRanks) {
  const auto fit = [](const Group& group) {
    nn::Linear model(1, 1);
    model.to(Dtype::float64);
    for (const Tensor& parameter : model.parameters()) nn::init::constant_(parameter, 0.5);
    DistributedDataParallel wrapper(model, group);
    // Of three ranks, the first has no points and the last has most.
    const auto border = [&](std::int64_t rank) {
      return 8 * rank * rank / group.size() / group.size();
    };
    const Tensor x = linspace(-1, 2, 8, {Dtype::float64})
                         .slice(0, border(group.rank()), border(group.rank() + 1))
                         .unsqueeze(1);
    optim::LBFGS(model.parameters(), {.max_iter = 4, .max_eval = 20}).step([&] {
      Tensor loss = mse_loss(exp(model.forward(x)), exp(1 - x));
      wrapper.backward(loss, static_cast<double>(x.size(0)));
      return loss;
    });
    wrapper.check_replicas();
    return cat({model.weight.flatten(), model.bias});
  };
  const Tensor alone = fit(this_rank_alone());
  EXPECT_LT(alone[0].item<double>(), 0);
  EXPECT_TRUE(test::are_close(fit(Group::world()), alone, 1e-9));
}

TEST(TrainRealWork, BackwardWithInputsSynchronisesThoseAlone) {
  nn::Linear model(1, 1);
  const DistributedDataParallel wrapper(model);
  model.forward(full({1, 1}, Group::world().rank())).sum().backward({.inputs = {model.weight}});
  EXPECT_TRUE(test::holds(model.weight.grad(), {(Group::world().size() - 1) / 2.0}, 1e-6));
  EXPECT_FALSE(model.bias.grad().defined());
}

}  // namespace
}  // namespace lockstep::train
