// What a Run refuses to save, or to call a success. Only rank 0 can see its scratch folder.
#include <fmt/core.h>

#include <cmath>
#include <filesystem>
#include <set>

#include <lockstep/lockstep.h>

#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

class TrainRun : public testing::Test {
 public:
  TrainRun() { reset(); }

  void reset() {
    for (const Tensor& parameter : model.parameters()) nn::init::constant_(parameter, 1);
    optimizer.zero_grad();
  }
  /// The input of sample i is i, and each step has two samples for each rank.
  train::Run start(Options options) {
    const Tensor x = arange(60L * world.size()).to(Dtype::float32).unsqueeze(1);
    options.batch_size = 2L * world.size();
    options.shuffle = false;
    options.schedule = ScheduleKind::constant;
    return {options, model, wrapper, optimizer, make_dataset(x, x)};
  }
  /// `loss_at` adds a term to the loss of a step.
  void train(const Options& options, const std::function<Tensor(std::int64_t step)>& loss_at) {
    train::Run run = start(options);
    while (run.next_step()) {
      optimizer.zero_grad();
      run.backward([&](const Batch& batch) {
        return model.forward(batch.inputs).mean() + loss_at(run.step());
      });
      if (!skips || wrapper.gradients_are_finite()) optimizer.step();
    }
    run.finish();
  }
  /// Takes an optimizer step after every third step, and gives the weight.
  double accumulate(const Options& options, bool keeps_local, std::int64_t stop_in = -1) {
    reset();
    train::Run run = start(options);
    while (run.next_step()) {
      const bool is_last = run.step() % 3 == 2;
      if (run.step() % 3 == 0) optimizer.zero_grad();
      {
        const auto local = wrapper.no_sync(keeps_local && !is_last);
        run.backward([&](const Batch& batch) { return model.forward(batch.inputs).mean(); });
      }
      if (is_last) optimizer.step();
      if (run.step() == stop_in && is_last_rank) request_stop();
    }
    run.finish();
    return model.weight.item<double>();
  }
  /// A collective: the steps of the states in `folder`.
  std::set<int> saved_steps(const std::filesystem::path& folder) const {
    std::vector<int> steps;
    for (int step = 0; step < 100 && world.rank() == 0; ++step) {
      if (exists(folder / fmt::format("step-{:09}", step))) steps.push_back(step);
    }
    steps = world.all_gather(Array::from_vector(steps, {std::ssize(steps)})).to_vector<int>();
    return {steps.begin(), steps.end()};
  }

  const Group world = Group::world();
  const bool is_last_rank = world.rank() == world.size() - 1;
  const std::string last_rank = "rank " + std::to_string(world.size() - 1);
  nn::Linear model{1, 1};
  DistributedDataParallel wrapper{model};
  optim::Sgd optimizer{model.parameters()};
  bool skips = false;
  test::Scratch scratch;
};

TEST_F(TrainRun, RefusesRanksWithOtherSettings) {
  if (world.size() == 1) GTEST_SKIP();
  const auto with = [&](const Options& of_last_rank) {
    const Tensor x = zeros({4, 1});
    train::Run(is_last_rank ? of_last_rank : Options(), model, wrapper, optimizer,
               make_dataset(x, x));
  };
  EXPECT_ERROR(with({.lr = 0.5}), "rank 0 has --lr 0.001", last_rank + " has --lr 0.5");
  EXPECT_ERROR(with({.seed = 3}), "--seed 0", "--seed 3");
  EXPECT_ERROR(with({.batch_size = 3}), "--batch-size 128", "--batch-size 3");
  EXPECT_ERROR(with({.shuffle = false}), "--no-shuffle");
  EXPECT_ERROR(with({.steps = 3}), "no --steps", "--steps 3");
  EXPECT_ERROR(with({.shards = 1}), "no --shards", "--shards 1");
  with({.data = "elsewhere", .threads = 1});
}

TEST_F(TrainRun, ComparesTheReplicasBeforeItSavesAnything) {
  if (world.size() == 1) GTEST_SKIP();
  for (const std::optional<int> shards : {std::optional<int>(), std::optional(4)}) {
    reset();
    train::Run run = start({.steps = 1, .save = scratch / "weights", .shards = shards});
    while (run.next_step()) {
      run.backward([&](const Batch& batch) { return model.forward(batch.inputs).mean(); });
      if (is_last_rank) model.bias.grad().mul_(2);
      optimizer.step();
    }
    EXPECT_ERROR(run.finish(), "replicas differ", "'bias'", last_rank);
    EXPECT_FALSE(exists(scratch / "weights"));
  }
}

TEST_F(TrainRun, SaysThatItReplacesTheOptimizersRate) {
  for (const double given : {5e-5, 1e-3}) {
    optimizer.set_lr(given);
    testing::internal::CaptureStderr();
    start({});
    const std::string printed = testing::internal::GetCapturedStderr();
    EXPECT_EQ(printed.find("rate of 5e-05 by a schedule that peaks at 0.001") != std::string::npos,
              given == 5e-5 && world.rank() == 0);
    EXPECT_EQ(printed.empty(), given == 1e-3 || world.rank() > 0);
  }
}

TEST_F(TrainRun, FailsOnceWeightsAreNotFiniteAndKeepsItsStates) {
  const auto nan_loss = [&](std::int64_t step) {
    return model.bias.sum() * (step == 45 && is_last_rank ? NAN : 0.0);
  };
  const auto nan_gradient_alone = [&](std::int64_t step) {
    return sqrt(model.bias * 0 + (step == 45 && is_last_rank ? 0 : 1)).sum();
  };
  int runs = 0;
  for (const auto& loss_at :
       std::vector<std::function<Tensor(std::int64_t)>>{nan_loss, nan_gradient_alone}) {
    for (const std::optional<int> shards : {std::optional<int>(), std::optional(world.size())}) {
      reset();
      const Options options{.steps = 100,
                            .checkpoint_dir = scratch / std::to_string(++runs),
                            .checkpoint_every = 10,
                            .shards = shards};
      EXPECT_ERROR(train(options, loss_at), "'bias' is not finite after step 45",
                   "in step 45, on " + last_rank, "state after 40 steps");
      EXPECT_EQ(saved_steps(options.checkpoint_dir), (std::set{20, 30, 40}));
    }
  }
}

TEST_F(TrainRun, NoticesWeightsThatAnUpdateOverflowed) {
  const Options options{.steps = 1, .lr = 1e30, .save = scratch / "weights"};
  EXPECT_ERROR(train(options, [&](auto /*step*/) { return model.bias.sum() * 1e30; }),
               "'bias' is not finite after step 0");
  EXPECT_FALSE(exists(scratch / "weights"));
}

TEST_F(TrainRun, GoesOnAfterAStepThatIsSkipped) {
  skips = true;
  const Options options{.steps = 4, .checkpoint_dir = scratch / "states", .checkpoint_every = 2};
  train(options,
        [&](auto step) { return model.bias.sum() * (step == 1 && is_last_rank ? NAN : 0.0); });
  EXPECT_NEAR(model.bias.item<double>(), 1 - 3e-3, 1e-6);
  EXPECT_EQ(saved_steps(options.checkpoint_dir), (std::set{2, 4}));
}

TEST_F(TrainRun, AllowsInfinityInAWeightThatStartsWithIt) {
  nn::Module masked;
  const Tensor logits = masked.register_parameter("logits", tensor({0, 1, -HUGE_VAL}, {3}));
  DistributedDataParallel ddp(masked);
  optim::Sgd sgd(masked.parameters());
  train::Run run({.steps = 1}, masked, ddp, sgd, make_dataset(ones({8}), ones({8})));
  while (run.next_step()) {
    run.backward([&](const Batch& /*batch*/) { return softmax(logits, 0).select(0, 0); });
    sgd.step();
  }
  run.finish();
  EXPECT_LT(logits.to_vector<double>()[0], 0);
}

TEST_F(TrainRun, StopsAndSavesOnlyAtTheEndOfAnAccumulation) {
  for (const bool keeps_local : {true, false}) {
    const Options options{.steps = 12,
                          .checkpoint_dir = scratch / (keeps_local ? "local" : "synchronised"),
                          .checkpoint_every = 7};
    const double uninterrupted = accumulate({.steps = 12}, keeps_local);
    EXPECT_TRUE(test::throws<Stopped>([&] { accumulate(options, keeps_local, 3); }, {"step 6"}));
    EXPECT_EQ(accumulate(options, keeps_local), uninterrupted);
    EXPECT_EQ(saved_steps(options.checkpoint_dir), (std::set{6, 9, 12}));
  }
}

TEST_F(TrainRun, WarnsOfAnAccumulationThatItsEndCutsShort) {
  testing::internal::CaptureStderr();
  accumulate({.steps = 4, .checkpoint_dir = scratch / "states"}, true);
  const std::string printed = testing::internal::GetCapturedStderr();
  EXPECT_EQ(printed.find("no optimizer step has applied") != std::string::npos, world.rank() == 0);
}

}  // namespace
}  // namespace lockstep::train
