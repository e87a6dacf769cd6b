#include <algorithm>

#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

// ---- Graphs that differ by rank and by step

TEST_F(Reducer, AnUnusedWeightHasNoGradient) {
  const Ddp ddp(model);
  for (int step = 0; step < 3; ++step) {
    model.zero_grad();
    (a * x).backward();
    EXPECT_TRUE(near(a.grad(), mean_x));
    EXPECT_FALSE(b.grad().defined());
  }
}

TEST_F(Reducer, RanksSwapWeightsPlainlyOrInsideACheckpoint) {
  const auto plainly = [](const Reentrant::Segment& f, const Tensor& in) { return f(in); };
  for (const auto run : {+plainly, reentrant_checkpoint, builtin_checkpoint}) {
    model.zero_grad();
    const Ddp ddp(model, world, one_each);
    for (int step = 0; step < 4; ++step) {
      const auto uses_a = [&](int on) { return (on + step) % 2 == 0; };
      model.zero_grad();
      run([&](const Tensor& in) { return (uses_a(rank) ? a : b) * in; }, x).backward();
      const double of_a = mean_of([&](int on) { return uses_a(on) ? x_on(on) : 0; });
      for (const auto& [weight, mean] : {std::pair{a, of_a}, std::pair{b, mean_x - of_a}}) {
        EXPECT_TRUE(mean == 0 ? near(weight.grad(), Tensor()) : near(weight.grad(), mean));
      }
    }
  }
}

TEST_F(Reducer, AWeightInTwoCheckpointsGetsBothGradients) {
  const auto times_a = [&](const Tensor& in) { return a * in; };
  for (const auto run : {reentrant_checkpoint, builtin_checkpoint}) {
    model.zero_grad();
    const Ddp ddp(model, world, one_each);
    for (int step = 0; step < 4; ++step) {
      model.zero_grad();
      run(times_a, run(times_a, x)).backward();
      EXPECT_TRUE(near(a.grad(), 6 * mean_x));
    }
    EXPECT_EQ(ddp.last_step().exchanges, 2) << "it has learnt to wait for both";
  }
}

TEST_F(Reducer, AGradientThatMissesItsBucketFollowsIt) {
  const Ddp ddp(model, world, one_each);
  (b * reentrant_checkpoint([&](const Tensor& in) { return b * in; }, x)).backward();
  EXPECT_TRUE(near(b.grad(), 6 * mean_x));
  EXPECT_EQ(ddp.last_step().collectives, 3);
}

TEST_F(Reducer, AWeightThawedLaterIsSynchronised) {
  a.requires_grad_(false);
  const Ddp ddp(model);
  (a * x + b).backward();
  EXPECT_FALSE(a.grad().defined());
  a.requires_grad_();
  for (int step = 0; step < 3; ++step) {
    model.zero_grad();
    (a * x + b).backward();
    EXPECT_TRUE(near(a.grad(), mean_x));
    EXPECT_EQ(ddp.last_step().collectives, step == 0 ? 2 : 1);
  }
}

// ---- Construction

TEST_F(Reducer, ConstructionCopiesRankZero) {
  const Tensor own = model.register_parameter("own", full({2}, rank));
  const Tensor buffer = model.register_buffer("buffer", full({2}, rank + 7, {Dtype::int64}));
  a.detach().fill_(rank + 5);
  const Ddp ddp(model, world, {.local = {own}});
  EXPECT_TRUE(near(a, 5));
  EXPECT_TRUE(near(buffer, 7));
  EXPECT_TRUE(near(own, rank));
}

TEST_F(Reducer, ModulesThatDifferAreRefusedByName) {
  if (size == 1) GTEST_SKIP();
  const bool odd = rank == last;
  nn::Module swapped;
  swapped.register_parameter(odd ? "b" : "a", zeros({2}));
  swapped.register_parameter(odd ? "a" : "b", zeros({2}));
  EXPECT_ERROR(Ddp(swapped), "rank 0 has parameter 'a'", last_rank + " has parameter 'b'");

  nn::Linear wider(2, odd ? 4 : 3);
  EXPECT_ERROR(Ddp(wider), "'weight'", "[3, 2]", "[4, 2]");
  nn::Linear retyped(2, 3);
  if (odd) retyped.to(Dtype::float64);
  EXPECT_ERROR(Ddp(retyped), "float32", "float64");
  nn::Linear shorter(2, 3, odd ? nn::Bias::without : nn::Bias::with);
  EXPECT_ERROR(Ddp(shorter), "'bias'", last_rank);
  EXPECT_ERROR(Ddp(model, world, {.bucket_bytes = odd ? 8U : 16U}), "bucket_bytes 8");

  const Ddp ddp(model);
  (a * x).backward();
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, AMistakeInWrappingIsReportedOnEveryRank) {
  EXPECT_ERROR(Ddp(model, world, {.local = {rank == last ? x : a}}), last_rank, "not the module's");
  const Ddp ddp(model);
  EXPECT_ERROR(Ddp(model), "'b' is already wrapped");
}

TEST_F(Reducer, AModuleMayHaveNothingToSend) {
  nn::Module bare;
  Ddp around_bare(bare);
  around_bare.backward(x * 2, 1);
  EXPECT_EQ(around_bare.last_step().buckets, 0);

  nn::Module hollow;
  const Tensor empty = hollow.register_parameter("empty", zeros({0, 3}, float64));
  const Ddp around_hollow(hollow);
  empty.sum().backward();
  EXPECT_TRUE(near(empty.grad(), zeros({0, 3})));
}

TEST_F(Reducer, AGradientFromBeforeTheWrappingIsAPassWithNoCount) {
  (a * x).backward();
  {
    const Ddp ddp(model);
    (a * x).backward();
    EXPECT_TRUE(near(a.grad(), 2 * mean_x));
  }
  Ddp ddp(model);
  EXPECT_GROUP_ERROR(ddp.backward(a * x, 10), "some with none");
}

TEST_F(Reducer, UnwrappingLeavesAPlainModule) {
  {
    const Ddp ddp(model);
    (a * x).backward();
  }
  (a * x).backward();
  EXPECT_TRUE(near(a.grad(), mean_x + x_on(rank)));
}

// ---- Several models

TEST_F(Reducer, ARankWithNoDataJoinsEachOfTwoModelsInTurn) {
  Weights other;
  Ddp first(model);
  Ddp second(other);
  if (rank == 0) {
    first.backward(a * other.a * x, 7);
  } else {
    second.backward({}, 0);
    first.backward({}, 0);
  }
  EXPECT_TRUE(near(a.grad(), 3));
  EXPECT_TRUE(near(other.a.grad(), 3));
}

struct Gan {
  Gan() {
    generator.append<nn::Linear>(2, 3);
    generator.append<nn::Tanh>();
    critic.append<nn::Linear>(3, 4);
    critic.append<nn::Tanh>();
    critic.append<nn::Linear>(4, 1);
    generator.to(Dtype::float64);
    critic.to(Dtype::float64);
    generator.to(home);
    critic.to(home);
  }

  void train(const Tensor& noise, const Tensor& real) {
    optim::Sgd for_critic(critic.parameters(), {.lr = 0.1});
    optim::Sgd for_generator(generator.parameters(), {.lr = 0.1});
    for (int step = 0; step < 3; ++step) {
      const Tensor fake = generator.forward(noise);
      const Tensor between = ((real + fake.detach()) / 2).requires_grad_();
      const Tensor slope =
          grad({critic.forward(between).sum()}, {between}, {.create_graph = true})[0];
      const Tensor penalty = (sqrt(slope.pow(2).sum(1)) - 1).pow(2).mean();
      for_critic.zero_grad();
      (critic.forward(fake.detach()).mean() - critic.forward(real).mean() + penalty).backward();
      for_critic.step();

      for_generator.zero_grad();
      for (const Tensor& weight : critic.parameters()) weight.requires_grad_(step == 1);
      (-critic.forward(fake).mean()).backward();
      for (const Tensor& weight : critic.parameters()) weight.requires_grad_();
      for_generator.step();
    }
  }

  Tensors parameters() const {
    Tensors all = generator.parameters();
    std::ranges::copy(critic.parameters(), std::back_inserter(all));
    return all;
  }

  nn::Sequential generator;
  nn::Sequential critic;
};

TEST_F(Reducer, AGanWithAGradientPenaltyTrainsAsOnOneProcess) {
  Gan shared;
  const Ddp generator(shared.generator, world, one_each);
  const Ddp critic(shared.critic, world, one_each);
  Gan alone;
  alone.generator.load_state_dict(shared.generator.state_dict());
  alone.critic.load_state_dict(shared.critic.state_dict());

  const Tensor noise = waves({size, 4, 2}, 0);
  const Tensor real = waves({size, 4, 3}, 1);
  shared.train(noise.select(0, rank), real.select(0, rank));
  alone.train(noise.flatten(0, 1), real.flatten(0, 1));
  for (std::size_t index = 0; index < shared.parameters().size(); ++index) {
    EXPECT_TRUE(near(shared.parameters()[index], alone.parameters()[index]));
    EXPECT_TRUE(same_on_every_rank(shared.parameters()[index]));
  }
}

}  // namespace
}  // namespace lockstep::test
