#include <lockstep/comm/core/options.h>
#include <lockstep/reducer/sharded/atomic_step.h>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

using optim::ShardOver;
using SavedArrays = std::map<std::string, Array>;

/// Sizes that do not divide, three dtypes, and parameters that must stay whole.
struct Assorted : nn::Module {
  Tensor make(const std::string& name, const Shape& shape, Dtype dtype) {
    return register_parameter(name, randn(shape, Generator(7), {dtype, home}));
  }
  Tensor wide = make("wide", {97, 131}, Dtype::float32);
  Tensor precise = make("precise", {5003}, Dtype::float64);
  Tensor narrow = make("narrow", {4201}, Dtype::bfloat16);
  Tensor sometimes = make("sometimes", {4099}, Dtype::float32);
  Tensor tiny = make("tiny", {3}, Dtype::float32);
  Tensor own = make("own", {8192}, Dtype::float32);
};

struct Trainee {
  explicit Trainee(const Group& group)
      : rank(group.rank()), ddp(model, group, {.local = {model.own}}) {}

  void train(optim::Optimizer& optimizer, int first_step, int steps) {
    for (int step = first_step; step < first_step + steps; ++step) {
      optimizer.zero_grad();
      Tensor loss = zeros({}, float64);
      for (const Tensor& weight : model.parameters()) {
        if (weight.is_same(model.sometimes) && (step % 2 == 0 || rank > 0)) continue;
        loss = loss + (weight * (rank + step + 1)).pow(2).sum().to(Dtype::float64);
      }
      loss.backward();
      optimizer.step();
    }
  }

  int rank;
  Assorted model;
  DistributedDataParallel ddp;
};

void expect_equal_arrays(const SavedArrays& actual, const SavedArrays& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, array] : expected) {
    EXPECT_EQ(actual.at(name).shape(), array.shape()) << name;
    EXPECT_TRUE(actual.at(name).to_vector<double>() == array.to_vector<double>()) << name;
  }
}

class ReducerShardedOptimizer : public OnEveryRank {
 public:
  template <class Base>
  void expect_the_bits_of(typename Base::Options options, const Group& group, ShardOver ranks) {
    Trainee plain(group);
    Trainee sharded(group);
    Base whole(plain.model.parameters(), options);
    optim::Sharded<Base> sliced(sharded.ddp, sharded.model.parameters(), options, ranks);
    plain.train(whole, 0, 3);
    sharded.train(sliced, 0, 3);
    expect_equal_arrays(sharded.model.state_dict(), plain.model.state_dict());
    expect_equal_arrays(sliced.state_dict(), whole.state_dict());

    // Each goes on from the state of the other kind.
    Base next_whole(plain.model.parameters(), options);
    optim::Sharded<Base> next_sliced(sharded.ddp, sharded.model.parameters(), options, ranks);
    next_whole.load_state_dict(sliced.state_dict());
    next_sliced.load_state_dict(whole.state_dict());
    plain.train(next_whole, 3, 2);
    sharded.train(next_sliced, 3, 2);
    expect_equal_arrays(sharded.model.state_dict(), plain.model.state_dict());

    // Steps are atomic once the state has been marked, in either of two ways.
    for (int step = 5; step < 12; ++step) {
      {
        const detail::SharedStateView marking(/*are_alike=*/step != 9, /*may_be_saved=*/true);
        next_sliced.state_dict();
      }
      plain.train(next_whole, step, 1);
      sharded.train(next_sliced, step, 1);
    }
    expect_equal_arrays(sharded.model.state_dict(), plain.model.state_dict());
    expect_equal_arrays(next_sliced.state_dict(), next_whole.state_dict());
  }
};

TEST_F(ReducerShardedOptimizer, GivesTheBitsAndTheStateOfThePlainOne) {
  expect_the_bits_of<optim::AdamW>({.lr = 0.1}, world, ShardOver::machine);
  expect_the_bits_of<optim::Adam>({.weight_decay = 0.1}, world, ShardOver::machine);
  expect_the_bits_of<optim::Sgd>({.momentum = 0.9, .nesterov = true}, world, ShardOver::machine);
  expect_the_bits_of<optim::RMSprop>({.momentum = 0.9, .centered = true}, world,
                                     ShardOver::machine);
}

TEST_F(ReducerShardedOptimizer, WorksAcrossMachinesAndInManyRounds) {
  const Group pairs = detail::duplicate_with(world, {.machine = rank / 2, .chunk_bytes = 5000});
  for (const ShardOver ranks : {ShardOver::machine, ShardOver::all_ranks}) {
    expect_the_bits_of<optim::AdamW>({.lr = 0.1}, pairs, ranks);
  }
}

TEST_F(ReducerShardedOptimizer, RemembersOnlyItsSlices) {
  nn::Linear model(512, 512);
  const DistributedDataParallel ddp(model);
  optim::Sharded<optim::AdamW> optimizer(ddp, {model.weight});
  model.forward(ones({1, 512})).sum().backward();
  const auto before = static_cast<double>(memory_stats().live_bytes);
  optimizer.step();
  const double whole_state = 2.0 * 512 * 512 * sizeof(float);
  EXPECT_NEAR(static_cast<double>(memory_stats().live_bytes) - before, whole_state / size,
              0.2 * whole_state / size);
}

TEST_F(ReducerShardedOptimizer, DividesMasterWeightsToo) {
  nn::Linear model(512, 512);
  model.to(Dtype::bfloat16);
  const DistributedDataParallel ddp(model);
  optim::Sharded<optim::Sgd> optimizer(ddp, {model.weight});
  model.weight.sum().backward();
  const auto before = static_cast<double>(memory_stats().live_bytes);
  optimizer.step();
  const double whole_master = 512.0 * 512 * sizeof(float);
  EXPECT_NEAR(static_cast<double>(memory_stats().live_bytes) - before, whole_master / size,
              0.2 * whole_master / size);
}

TEST_F(ReducerShardedOptimizer, RefusesToOutliveItsWrapper) {
  if (size == 1) GTEST_SKIP();
  nn::Linear model(128, 128);
  std::optional<DistributedDataParallel> ddp(std::in_place, model);
  optim::Sharded<optim::Sgd> optimizer(*ddp, model.parameters());
  ddp.reset();
  model.forward(full({1, 128}, rank)).sum().backward();
  EXPECT_ERROR(optimizer.step(), "Sharded", "is gone");
  ddp.emplace(model, world.split(rank));
  model.forward(full({1, 128}, rank)).sum().backward();
  EXPECT_ERROR(optimizer.step(), "Sharded", "is gone");
}

/// Two weights of one size, with the gradients 1 and 2.
struct Twins : nn::Module {
  explicit Twins(const Group& group) : ddp(*this, group) { (a + 2 * b).sum().backward(); }

  Tensor a = register_parameter("a", full({8192}, 10, float64));
  Tensor b = register_parameter("b", full({8192}, 20, float64));
  DistributedDataParallel ddp;
};

TEST_F(ReducerShardedOptimizer, RanksMayListTheParametersInAnyOrder) {
  const Twins twins(world);
  const Tensors listed = rank == 0 ? Tensors{twins.a, twins.b} : Tensors{twins.b, twins.a};
  optim::Sharded<optim::Sgd> optimizer(twins.ddp, listed, {.lr = 1, .momentum = 0.5});
  optimizer.step();
  EXPECT_TRUE(near(twins.a, 9));
  EXPECT_TRUE(near(twins.b, 18));
  EXPECT_TRUE(
      near(Tensor(optimizer.state_dict().at("0.state.momentum_buffer")), rank == 0 ? 1 : 2));
}

TEST_F(ReducerShardedOptimizer, AStateTakenOnOneRankNeverPairsWithAStep) {
  if (size == 1) GTEST_SKIP();
  const Twins twins(world.duplicate());
  optim::Sharded<optim::Sgd> optimizer(twins.ddp, twins.parameters(), {.lr = 1, .momentum = 0.5});
  optimizer.step();
  const auto save_or_step = [&] { rank == 0 ? void(optimizer.state_dict()) : optimizer.step(); };
  EXPECT_GROUP_ERROR(save_or_step(), "Sharded::state_dict(", "Sharded::step(");
}

TEST_F(ReducerShardedOptimizer, RefusesRatesThatDifferByRank) {
  if (size == 1) GTEST_SKIP();
  const Twins twins(world.duplicate());
  optim::Sharded<optim::Sgd> optimizer(twins.ddp, twins.parameters(), {.lr = rank + 1.0});
  EXPECT_GROUP_ERROR(optimizer.step(), "the ranks disagree", "Sharded::step(");
}

}  // namespace
}  // namespace lockstep::test
