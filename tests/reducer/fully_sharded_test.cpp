// Sharding changes what a rank holds, and no result.
#include <lockstep/array/core/residency.h>

#include "reducer/tied_net.h"

namespace lockstep::test {
namespace {

using Fsdp = FullyShardedDataParallel;

/// Takes the norm of a whole parameter, so a slice would give another step.
class NormalisedSgd final : public optim::Optimizer {
 public:
  explicit NormalisedSgd(Tensors parameters) : Optimizer(std::move(parameters), 0.1) {}

 private:
  void update(const Update& u) override {
    u.parameter.add_(u.grad * u.parameter.norm() / u.grad.norm(), -0.1 * u.lr);
  }
};

class FullySharded : public InEveryLayout {
 public:
  using Training = std::function<void(TiedNet&, DistributedDataParallel&)>;

  static Group roomy_group() {
    detail::GroupOptions chosen = options();
    chosen.chunk_bytes = 4096;
    return make_group(chosen);
  }

  void expect_like_replicas(const Training& train, double tolerance = 1e-5,
                            ParameterSharding sharding = ParameterSharding::full) const {
    TiedNet expected;
    DistributedDataParallel replicated(expected, ranks);
    train(expected, replicated);

    DataParallel<TiedNet> sharded([] { return std::make_unique<TiedNet>(); }, {home}, ranks,
                                  {.bucket_bytes = TiedNet::unit_bytes, .sharding = sharding});
    TiedNet& net = sharded.module();
    const int sharing = sharding == ParameterSharding::hybrid ? ranks.local_size() : size;
    EXPECT_EQ(detail::has_sharded_storage(net.tokens.weight), sharing > 1);
    train(net, sharded.wrapper());
    EXPECT_TRUE(near(net.all_weights(), expected.all_weights(), tolerance));
    EXPECT_FALSE(near(net.all_weights(), TiedNet().all_weights(), tolerance));
    ASSERT_EQ(net.norms.size(), expected.norms.size());
    for (std::size_t step = 0; step < net.norms.size(); ++step) {
      EXPECT_NEAR(net.norms[step], expected.norms[step], 10 * tolerance * expected.norms[step]);
    }
  }

  static void train_with_momentum(TiedNet& net, DistributedDataParallel& wrapper) {
    optim::Sgd optimizer(net.parameters(), {.lr = 0.2, .momentum = 0.9, .weight_decay = 0.01});
    net.train_steps(wrapper, optimizer, 0, 4, 2);
  }

  const Group ranks = roomy_group();
};

TEST_P(FullySharded, TrainsAsReplicasDo) {
  expect_like_replicas(train_with_momentum);
  expect_like_replicas(train_with_momentum, 1e-5, ParameterSharding::gradients);
}

TEST_P(FullySharded, HybridShardingNeedsMachinesOfOneSize) {
  const Array sizes = ranks.all_gather(Array::full({1}, ranks.local_size()));
  if (Tensor(sizes).min().item<int>() == Tensor(sizes).max().item<int>()) {
    return expect_like_replicas(train_with_momentum, 1e-5, ParameterSharding::hybrid);
  }
  TiedNet net;
  EXPECT_ERROR(Fsdp(net, ranks, {.sharding = ParameterSharding::hybrid}), "sharding hybrid over 1");
  EXPECT_ERROR(ShardedConstruction(ranks, {.sharding = ParameterSharding::hybrid}),
               "machines differ");
}

TEST_P(FullySharded, ServesEveryKindOfOptimizer) {
  expect_like_replicas([](TiedNet& net, DistributedDataParallel& wrapper) {
    NormalisedSgd optimizer(net.parameters());
    net.train_steps(wrapper, optimizer, 0, 2);
  });
  expect_like_replicas([](TiedNet& net, DistributedDataParallel& wrapper) {
    optim::Sharded<optim::AdamW> optimizer(wrapper, net.parameters(), {.lr = 0.01, .eps = 1e-3});
    net.train_steps(wrapper, optimizer, 0, 3);
  });
}

TEST_P(FullySharded, GradientsAndWeightsMayBeChangedByHand) {
  expect_like_replicas([](TiedNet& net, DistributedDataParallel& wrapper) {
    for (int step = 0; step < 2; ++step) {
      net.loss(step, Group::world().rank()).backward();
      nn::clip_grad_value_(net.parameters(), 0.05);
      EXPECT_TRUE(wrapper.gradients_are_finite());
      const NoGrad unrecorded;
      for (const Tensor& parameter : net.parameters()) {
        if (!parameter.grad().defined()) continue;
        parameter.grad().mul_(0.5);
        parameter.sub_(parameter.grad());
      }
      net.layers[3].weight.select(0, 70).fill_(0.25);
    }
  });
}

TEST_P(FullySharded, WorksInMixedPrecision) {
  expect_like_replicas(
      [](TiedNet& net, DistributedDataParallel& wrapper) {
        const Autocast mixed;
        optim::Sgd optimizer(net.parameters(), {.lr = 0.5});
        net.train_steps(wrapper, optimizer, 0, 1);
      },
      1e-4);
}

TEST_P(FullySharded, RanksMayUseUnitsInDifferentOrders) {
  expect_like_replicas([this](TiedNet& net, DistributedDataParallel& /*wrapper*/) {
    optim::Sgd optimizer(net.parameters(), {.lr = 0.1});
    for (int step = 0; step < 3; ++step) {
      Tensor x = ones({2, TiedNet::width}, {.device = home});
      for (int layer = rank; layer < 8; ++layer) {
        x = tanh(net.layers[(layer * (2 * rank + 1) + step) % 8].forward(x));
      }
      x.sum().backward();
      optimizer.step();
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Reducer, FullySharded, testing::Values(layouts[0], layouts[1], layouts[2]),
                         testing::PrintToStringParamName());

class ReducerSharding : public OnEveryRank {
 public:
  void SetUp() override {
    if (size == 1) GTEST_SKIP() << "One rank shards nothing.";
  }

  const Group group = world.duplicate();
};

TEST_F(ReducerSharding, NoRankEverHoldsTheWholeModel) {
  constexpr std::int64_t width = 128;
  constexpr int depth = 64;
  constexpr std::size_t weight_bytes = width * width * sizeof(float);
  constexpr std::size_t share = depth * weight_bytes / 2;  // A rank's most, with two ranks.
  const auto peak_of = [](const std::function<void()>& work) {
    const std::size_t before = memory_stats().live_bytes;
    reset_peak_memory();
    work();
    return memory_stats().peak_bytes - before;
  };

  nn::Sequential net;
  const auto construct = [&] {
    const ShardedConstruction sharded(group);
    for (int layer = 0; layer < depth; ++layer) net.append<nn::Linear>(width, width);
  };
  EXPECT_LT(peak_of(construct), share + (6 * weight_bytes));
  const Fsdp wrapper(net, group, {.bucket_bytes = weight_bytes});
  for (const bool is_mixed : {false, true}) {
    const Autocast mixed(is_mixed);
    Tensor loss;
    EXPECT_LT(peak_of([&] { loss = net.forward(ones({1, width})).sum(); }), 6 * weight_bytes);
    EXPECT_LT(peak_of([&] { loss.backward(); }), share + (8 * weight_bytes));
    net.zero_grad();
  }
}

TEST_F(ReducerSharding, ConstructionKeepsWhatRankZeroDrew) {
  const auto weights = [&](ParameterSharding sharding) {
    manual_seed(3);
    const auto make = [] {
      auto net = std::make_unique<nn::Sequential>();
      for (int layer = 0; layer < 4; ++layer) net->append<nn::Linear>(80, 80);
      nn::init::normal_(net->parameters()[2]).detach().select(0, 79).mul_(2);
      return net;
    };
    DataParallel<nn::Sequential> parallel(make, {home}, group, {.sharding = sharding});
    Tensors flat;
    for (const Tensor& each : parallel.module().parameters())
      flat.push_back(each.detach().flatten());
    return cat(flat);
  };
  const Tensor expected = weights(ParameterSharding::none);
  EXPECT_TRUE(near(weights(ParameterSharding::full), expected, 0));
}

TEST_F(ReducerSharding, OneRankMayReadTheWeightsWhileTheOthersJoin) {
  TiedNet net;
  const Tensor expected = net.all_weights();
  const Fsdp wrapper(net, group, {.bucket_bytes = TiedNet::unit_bytes});
  if (rank == last) {
    EXPECT_TRUE(near(net.all_weights(), expected, 0));
  }
  wrapper.join();
}

TEST_F(ReducerSharding, AStepThatOneRankSkipsIsAnErrorThatNamesIt) {
  TiedNet net;
  const Fsdp wrapper(net, group);
  optim::Sgd optimizer(net.parameters());
  net.loss(0, rank).backward();
  if (rank != last) optimizer.step();
  EXPECT_GROUP_ERROR(net.loss(1, rank), "out of step", "rank 0", last_rank + " has 0 times");
}

TEST_F(ReducerSharding, ABackwardThatOneRankLeavesOutIsAnErrorThatNamesIt) {
  TiedNet net;
  const Fsdp wrapper(net, group);
  EXPECT_GROUP_ERROR(rank == last ? wrapper.join() : net.loss(0, rank).backward(),
                     "rank 0 has ended a backward", last_rank + " is in join()");
}

TEST_F(ReducerSharding, APartlySynchronisedGradientCannotBeChangedOrUsed) {
  TiedNet net;
  Fsdp wrapper(net, group);
  optim::Sgd optimizer({net.tokens.weight});
  {
    const auto held = wrapper.no_sync();
    net.loss(0, rank).backward();
  }
  EXPECT_ERROR(optimizer.step(), "'tokens.weight' has not been synchronised");
  net.tokens.weight.grad().mul_(2);
  EXPECT_GROUP_ERROR(net.loss(1, rank).backward(), "'tokens.weight' was changed while only partly");
}

TEST_F(ReducerSharding, AWeightThatChangesBeforeBackwardIsNoticedUnderAutocastToo) {
  TiedNet net;
  const Fsdp wrapper(net, group);
  const Autocast mixed;
  const Tensor loss = net.loss(0, rank);
  net.layers[5].weight.detach().add_(1);
  EXPECT_ERROR(loss.backward(), "changed in place");
}

TEST_F(ReducerSharding, WhatCannotBeShardedIsRefused) {
  TiedNet net;
  EXPECT_ERROR(Fsdp(net, group, {.wire = Wire::bfloat16}), "no wire but float32");
  {
    Fsdp wrapper(net, group);
    EXPECT_ERROR(wrapper.backward_in_shards({size}, {}), "need ParameterSharding::none");
  }
  EXPECT_ERROR(DistributedDataParallel(net, group), "'layers.7.weight' is sharded already");
}

}  // namespace
}  // namespace lockstep::test
