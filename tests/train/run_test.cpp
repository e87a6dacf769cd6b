#include <lockstep/lockstep.h>

#include "counting.h"
#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

struct Training : testing::Test {
  train::Run start(const Options& options) {
    return {options, model, wrapper, optimizer, std::make_shared<Counting>(5)};
  }

  std::vector<std::int64_t> batch_sizes(Options options) {
    options.batch_size = 2;
    train::Run run = start(options);
    std::vector<std::int64_t> sizes;
    while (run.next_step()) sizes.push_back(run.batch().size);
    return sizes;
  }

  nn::Linear model{2, 2};
  DistributedDataParallel wrapper{model};
  optim::Sgd optimizer{model.parameters(), {}};
  test::Scratch scratch;
};

TEST_F(Training, EndsAtTheFirstLimit) {
  using Sizes = std::vector<std::int64_t>;
  EXPECT_EQ(batch_sizes({}), (Sizes{2, 2, 1}));
  EXPECT_EQ(batch_sizes({.epochs = 2}), (Sizes{2, 2, 1, 2, 2, 1}));
  EXPECT_EQ(batch_sizes({.steps = 4}), (Sizes{2, 2, 1, 2}));
  EXPECT_EQ(batch_sizes({.epochs = 1, .steps = 4}), (Sizes{2, 2, 1}));
  EXPECT_EQ(batch_sizes({.epochs = 2, .steps = 2}), (Sizes{2, 2}));
  EXPECT_EQ(batch_sizes({.steps = 0}), Sizes{});
  EXPECT_ERROR(batch_sizes({.steps = -1}), "-1");
}

TEST_F(Training, FollowsTheSchedule) {
  const optim::Schedule expected = optim::cosine_schedule(0.5, 120);
  train::Run run = start({.steps = 120, .lr = 0.5});
  for (int step = 0; run.next_step(); ++step) ASSERT_EQ(optimizer.lr(), expected(step));
  EXPECT_EQ(optimizer.lr(), expected(119));
}

TEST_F(Training, ReportsTheWeightedLossOfEachStepUpToAnEarlyEnd) {
  train::Run run = start({.steps = 100, .report = scratch / "report"});
  EXPECT_ERROR(run.record(ones({}), 1), "next_step()");
  for (int step = 0; step < 3; ++step) {
    run.next_step();
    run.record(full({}, step), 3);
    run.record(full({}, step + 4), 1);
    run.record(Tensor(), 0);
  }
  run.finish();
  EXPECT_TRUE(test::read_file(scratch / "report").ends_with("\"losses\":[1.0,2.0,3.0]}\n"));
}

TEST_F(Training, EvaluatesAfterEachEpochAndOnceAtTheEnd) {
  train::Run run = start({.epochs = 3});
  int evaluations = 0;
  run.evaluate_on(std::make_shared<Counting>(1), [&](const Tensor& inputs) {
    ++evaluations;
    return inputs;
  });
  for (int epoch = 0; run.next_step(); ++epoch) EXPECT_EQ(evaluations, epoch);
  run.finish();
  EXPECT_EQ(evaluations, 3);
}

TEST_F(Training, ResumesOnlyInTheSameOrderOfData) {
  const Options options{.steps = 2, .checkpoint_dir = scratch / "states"};
  const auto with = [&](const auto& change) {
    Options changed = options;
    change(changed);
    return batch_sizes(changed);
  };
  {
    train::Run run = start({.batch_size = 2, .checkpoint_dir = options.checkpoint_dir});
    ASSERT_TRUE(run.next_step());
    request_stop();
    EXPECT_THROW(run.next_step(), Stopped);
  }
  EXPECT_ERROR(start(options).next_step(), "batch size was 2 and is now 128");
  EXPECT_ERROR(with([](Options& changed) { changed.seed = 1; }), "seed was 0 and is now 1");
  EXPECT_ERROR(with([](Options& changed) { changed.shuffle = false; }), "shuffling");
  EXPECT_ERROR(with([](Options& changed) { changed.steps = 0; }), "of step 1", "after step 0");
  EXPECT_EQ(with([](Options& changed) { changed.lr = 5; }).size(), 1);
}

}  // namespace
}  // namespace lockstep::train
