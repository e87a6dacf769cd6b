#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

struct Sharded : nn::Module {
  Sharded() { to(home); }
  Tensor loss(const Tensor& x, bool uses_rare) {
    const auto head = [this](const Tensor& in) { return tanh(second.forward(in)); };
    const Tensor y = reentrant_checkpoint(head, dropout(norm.forward(first.forward(x)), drop_rate));
    return (uses_rare ? y * rare : y).pow(2).mean();
  }

  nn::Linear& first = add<nn::Linear>("first", 3, 5);
  nn::BatchNorm1d& norm = add<nn::BatchNorm1d>("norm", 5);
  nn::Linear& second = add<nn::Linear>("second", 5, 2);
  Tensor rare = register_parameter("rare", waves({2}, 1).to(Device()));
  Tensor unused = register_parameter("unused", ones({3}));
  double drop_rate = 0.25;
};

int rows_in(int shard) { return shard % 4 == 2 ? 0 : 2 + shard; }
Tensor inputs_of(int shard, int step) {
  return waves({rows_in(shard), 3}, shard + 0.3 * step).to(Dtype::float32);
}

/// The losses, weights and buffers of a few steps with clipping.
std::vector<double> train_in_shards(const Group& group, int shards) {
  Sharded model;
  const Generator shared(1);
  for (const Tensor& weight : model.parameters()) nn::init::normal_(weight, 0, 1, shared);
  DistributedDataParallel ddp(model, group, {.bucket_bytes = group.size() == 2 ? 1U : 0U});
  optim::AdamW optimizer(model.parameters(), {.lr = 0.05});
  std::vector<double> results;
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    results.push_back(ddp.backward_in_shards({shards, 5, step}, [&](int shard) {
      return ShardLoss{model.loss(inputs_of(shard, step), shard == 3), 1.0 * rows_in(shard)};
    }));
    nn::clip_grad_norm_(model.parameters(), 0.1);
    optimizer.step();
  }
  EXPECT_FALSE(model.unused.grad().defined());
  EXPECT_EQ(model.norm.num_batches_tracked.item<int>(), 3);
  for (const auto& [name, values] : model.state_dict()) {
    std::ranges::copy(values.to_vector<double>(), std::back_inserter(results));
  }
  return results;
}

class ShardsInEveryLayout : public InEveryLayout {};

TEST_P(ShardsInEveryLayout, GiveTheBitsOfOneProcess) {
  const Group alone = group.split(rank);
  for (const int shards : {4, 7, 11}) {
    EXPECT_EQ(train_in_shards(group, shards), train_in_shards(alone, shards)) << shards;
  }
}

INSTANTIATE_TEST_SUITE_P(Reducer, ShardsInEveryLayout,
                         testing::Values(layouts[0], layouts[1], layouts[2]),
                         testing::PrintToStringParamName());

class ReducerShards : public OnEveryRank {};

TEST_F(ReducerShards, GiveTheMeanWeightedByCount) {
  Sharded model;
  Sharded reference;
  model.drop_rate = reference.drop_rate = 0;
  DistributedDataParallel ddp(model);
  const double loss = ddp.backward_in_shards({.shards = 5}, [&](int shard) {
    if (shard == 0) reference.load_state_dict(model.state_dict());
    return ShardLoss{model.loss(inputs_of(shard, 0), shard == 3), 1.0 * rows_in(shard)};
  });
  if (rank != 0) return;

  constexpr double total = 2 + 3 + 5 + 6;
  double expected_loss = 0;
  Tensor expected_mean = zeros_like(model.norm.running_mean);
  for (const int shard : {0, 1, 3, 4}) {
    reference.norm.running_mean.fill_(0);
    const Tensor share = reference.loss(inputs_of(shard, 0), shard == 3) * (rows_in(shard) / total);
    share.backward();
    expected_loss += share.item<double>();
    expected_mean = expected_mean + reference.norm.running_mean * (rows_in(shard) / total);
  }
  EXPECT_NEAR(loss, expected_loss, 1e-6);
  EXPECT_TRUE(near(model.norm.running_mean, expected_mean, 1e-6));
  for (std::size_t index = 0; index < model.parameters().size(); ++index) {
    EXPECT_TRUE(near(model.parameters()[index].grad(), reference.parameters()[index].grad(), 1e-5));
  }
}

TEST_F(ReducerShards, DrawByStepAndShardAndLeaveTheDefaultGeneratorAlone) {
  nn::Linear layer(1, 1);
  DistributedDataParallel ddp(layer);
  const auto draw_of = [&](int step, int wanted) {
    return ddp.backward_in_shards(
        {4, 9, step}, [&](int shard) { return ShardLoss{rand({}), shard == wanted ? 1.0 : 0.0}; });
  };
  manual_seed(1);
  EXPECT_EQ(draw_of(0, 1), draw_of(0, 1));
  EXPECT_NE(draw_of(0, 1), draw_of(0, 2));
  EXPECT_NE(draw_of(0, 1), draw_of(1, 1));
  const auto next = rand({}).item<float>();
  manual_seed(1);
  EXPECT_EQ(rand({}).item<float>(), next);
}

TEST_F(ReducerShards, DoNotDependOnTheNumberOfThreads) {
  if (size > 1) GTEST_SKIP() << "one rank shows it";
  const int threads = num_threads();
  nn::Linear layer(4000, 600);
  DistributedDataParallel ddp(layer);
  const Tensor x = randn({24, 4000});
  const auto gradient_on = [&](int count) {
    set_num_threads(count);
    layer.zero_grad();
    ddp.backward_in_shards({}, [&](int) { return ShardLoss{layer.forward(x).pow(2).mean(), 24}; });
    return layer.weight.grad().clone();
  };
  const Tensor on_one = gradient_on(1);
  EXPECT_EQ((gradient_on(3) != on_one).sum().item<int>(), 0);
  set_num_threads(threads);
  layer.zero_grad();
  layer.forward(x).pow(2).mean().backward();
  EXPECT_LT(abs(layer.weight.grad() - on_one).max().item<double>(), 1e-6);
}

TEST_F(ReducerShards, AFailureThrowsOnEveryRankAndChangesNothing) {
  Sharded model;
  DistributedDataParallel ddp(model);
  const auto forward = [&](int shard) {
    const Tensor loss = model.loss(inputs_of(0, 0), false);
    if (shard == 5) throw Error("bad shard");
    return ShardLoss{loss, 2};
  };
  EXPECT_ERROR(ddp.backward_in_shards({.shards = 6}, forward), "bad shard");
  EXPECT_FALSE(model.first.weight.grad().defined());
  EXPECT_TRUE(near(model.norm.running_var, 1));
  EXPECT_ERROR(ddp.backward_in_shards({.shards = size - 1}, forward), "shards cannot go to");
  ddp.backward_in_shards({.shards = 5}, forward);
  EXPECT_TRUE(same_on_every_rank(model.first.weight.grad()));
}

}  // namespace
}  // namespace lockstep::test
