#include <algorithm>
#include <future>
#include <limits>
#include <optional>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

using Ddp = DistributedDataParallel;
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Weights : nn::Module {
  Tensor a = register_parameter("a", full({}, 3, float64));
  Tensor b = register_parameter("b", full({}, 3, float64));
};

/// Both weights are 3, and x is 1, 3, 5 and so on, so its mean over ranks is their number.
class Reducer : public OnEveryRank {
 public:
  static double x_on(int rank) { return 2 * rank + 1; }

  Weights model;
  const Tensor a = model.a;
  const Tensor b = model.b;
  const Tensor x = full({}, x_on(rank), float64).requires_grad_();
  const double mean_x = size;
  const DdpOptions one_each{.bucket_bytes = 1};
};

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

// ---- Accumulation and counts

TEST_F(Reducer, NoSyncKeepsGradientsLocal) {
  Ddp ddp(model);
  (a * x).backward();
  {
    const auto local = ddp.no_sync();
    (a * b * x).backward();
    EXPECT_EQ(ddp.last_step().exchanges, 0);
    EXPECT_TRUE(near(a.grad(), mean_x + 3 * x_on(rank)));
  }
  const auto inactive = ddp.no_sync(false);
  (a * x).backward();
  EXPECT_TRUE(near(a.grad(), 5 * mean_x));
  EXPECT_TRUE(near(b.grad(), 3 * mean_x));
}

TEST_F(Reducer, ALocalSumMayBeChanged) {
  Ddp ddp(model);
  {
    const auto local = ddp.no_sync();
    ((a + b) * x).backward();
  }
  a.grad().mul_(10);
  b.set_grad(b.grad() * 100);
  ((a + b) * x).backward();
  EXPECT_TRUE(near(a.grad(), 11 * mean_x));
  EXPECT_TRUE(near(b.grad(), 101 * mean_x));
}

TEST_F(Reducer, ChangingAGradientThatIsPartlySynchronisedIsAnError) {
  Ddp ddp(model);
  (a * x).backward();
  if (const auto local = ddp.no_sync(); rank == last) (a * x).backward();
  a.grad().mul_(0.5);
  EXPECT_GROUP_ERROR((a * x).backward(), last_rank, "'a'", "partly synchronised");
  model.zero_grad();
  (a * x).backward();
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, CountsWeighPassesAndRanks) {
  Ddp ddp(model);
  if (const auto local = ddp.no_sync(); rank == 0) ddp.backward(a * 1, 10);
  ddp.backward(a * 0, rank == last ? 100 : 0);
  EXPECT_TRUE(near(a.grad(), 10.0 / 110));

  ddp.backward(a * x, rank + 1);
  const double weighted = mean_of([](int on) { return (on + 1) * x_on(on); }) / ((size + 1) / 2.0);
  EXPECT_TRUE(near(a.grad(), 10.0 / 110 + weighted)) << "the first part is not rescaled";
}

TEST_F(Reducer, ARankWithNoDataIsIgnored) {
  Ddp ddp(model);
  for (const Tensor& ignored : {Tensor(), a * b * not_a_number}) {
    model.zero_grad();
    ddp.backward(rank == 0 ? a * x : ignored, rank == 0 ? 4 : 0);
    EXPECT_TRUE(near(a.grad(), 1));
    EXPECT_FALSE(b.grad().defined());
  }
  ddp.backward(a * b, 0);
  EXPECT_TRUE(near(a.grad(), 1)) << "a total of 0 adds nothing";
  EXPECT_FALSE(b.grad().defined());
}

TEST_F(Reducer, ALossThatReachesNoParameterStillCounts) {
  Ddp ddp(model);
  ddp.backward(rank == 0 ? a * x : x.detach(), 5);
  EXPECT_TRUE(near(a.grad(), 1.0 / size));
}

TEST_F(Reducer, ZeroGradForgetsTheCountsOfLocalPasses) {
  Ddp ddp(model);
  {
    const auto local = ddp.no_sync();
    ddp.backward(a * x, 1000);
  }
  model.zero_grad();
  ddp.backward(a * x, 2);
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, ClearingOnlySomeOfTheCountedSumsIsAnError) {
  Ddp ddp(model);
  {
    const auto local = ddp.no_sync();
    ddp.backward(rank == 0 ? a * b * x : a * x, 1000);
  }
  a.set_grad({});
  EXPECT_GROUP_ERROR(ddp.backward(a * b * x, 2), "only some gradients were cleared");
}

TEST_F(Reducer, ABadCountStillTakesPartInTheModelsCollectives) {
  Ddp ddp(model);
  EXPECT_ERROR(ddp.backward(all_reduce(a * x, world), rank == last ? -1 : 1), "not -1");
  ddp.backward(a * x, 1);
  EXPECT_TRUE(near(a.grad(), mean_x));
}

TEST_F(Reducer, ParametersOnSeveralDevicesAreRefused) {
  model.register_parameter("apart", zeros({}, {.device = "cpu:3"}));
  EXPECT_ERROR(Ddp{model}, "'a' is on ", "'apart' on cpu:3");
}

TEST_F(Reducer, BadCountsThrowOnEveryRank) {
  Ddp ddp(model);
  EXPECT_ERROR(ddp.backward(a * x, rank == last ? -1 : 1), "count must be at least 0, not -1");
  EXPECT_ERROR(ddp.backward(a * x, rank == last ? not_a_number : 1), "not nan");
  EXPECT_ERROR(ddp.backward(rank == last ? Tensor() : a * x, 2), "the loss is undefined");
  if (const auto local = ddp.no_sync(); rank == last) (a * x).backward();
  EXPECT_GROUP_ERROR(ddp.backward(a * x, 2), "some with none");
  EXPECT_FALSE(a.grad().defined());
}

// ---- Buffers and local tensors

TEST_F(Reducer, OnlyChangedFloatingBuffersAreAveraged) {
  const Tensor moving = model.register_buffer("moving", zeros({3}, float64));
  const Tensor constant = model.register_buffer("constant", full({3}, 0.1, float64));
  const Tensor counter = model.register_buffer("counter", zeros({}, {Dtype::int64}));
  const Tensor own_buffer = model.register_buffer("own_buffer", zeros({}));
  const Ddp ddp(model, world, {.local = {own_buffer, b}});
  for (int step = 1; step <= 3; ++step) {
    if (rank == last) moving.add_(size);
    counter.fill_(rank);
    own_buffer.fill_(rank);
    ((a + b) * x).backward();
    EXPECT_TRUE(near(moving, step));
    EXPECT_TRUE(near(constant, full({3}, 0.1, float64), 0));
    EXPECT_TRUE(near(counter, rank));
    EXPECT_TRUE(near(own_buffer, rank));
    EXPECT_TRUE(near(b.grad(), step * x_on(rank)));
  }
  EXPECT_EQ(ddp.last_step().exchanges, 1);
}

// ---- Guards

TEST_F(Reducer, AStepOnUnsynchronisedGradientsIsAnError) {
  Ddp ddp(model);
  optim::Sgd sgd(model.parameters(), {.lr = 1});
  {
    const auto local = ddp.no_sync();
    (b * x).backward();
  }
  EXPECT_ERROR(sgd.step(), "'b' has not been synchronised");
  (a * x).backward();
  sgd.step();
  EXPECT_TRUE(near(b, 3 - mean_x));
}

TEST_F(Reducer, AllRanksAgreeOnWhetherGradientsAreFinite) {
  const Ddp ddp(model, world, {.local = {b}});
  EXPECT_TRUE(ddp.gradients_are_finite());
  for (const Tensor& weight : {a, b}) {
    for (const double factor : {1e300, std::numeric_limits<double>::infinity(), not_a_number}) {
      model.zero_grad();
      (a + b + weight * (rank == last ? factor : 1)).backward();
      EXPECT_EQ(ddp.gradients_are_finite(), std::isfinite(factor));
    }
  }
}

TEST_F(Reducer, TheChecksumNamesTheParameterThatDiffers) {
  if (size == 1) GTEST_SKIP();
  const Ddp ddp(model, world, {.checksum_interval = 2});
  (a * x).backward();
  (a * x).backward();
  if (rank == last) b.detach().add_(1e-15);
  (a * x).backward();
  EXPECT_GROUP_ERROR((a * x).backward(), "replicas differ", "'b'", last_rank);
}

TEST_F(Reducer, AFailureOnOneRankThrowsOnAllAndTheNextStepWorks) {
  const Ddp ddp(model, world, one_each);
  const auto fail_on_last = [&] {
    if (rank == last) throw Error("out of luck");
  };
  for (int step = 1; step <= 2; ++step) {
    (b * (a * x)).backward();
    EXPECT_ERROR((b * on_the_way_back(a * x, fail_on_last)).backward(), "out of luck");
    EXPECT_TRUE(near(a.grad(), step * 3 * mean_x));
    EXPECT_TRUE(near(b.grad(), step * 3 * mean_x));
  }
}

TEST_F(Reducer, AFailureUnderNoSyncSpoilsTheSynchronisation) {
  Ddp ddp(model);
  if (const auto local = ddp.no_sync(); rank == last) {
    const Tensor loss = b * on_the_way_back(a * x, [] { throw Error("out of luck"); });
    EXPECT_ERROR(loss.backward(), "out of luck");
  }
  EXPECT_GROUP_ERROR((a * x).backward(), last_rank, "out of luck");
}

TEST_F(Reducer, RanksOutOfStepAreNamed) {
  if (size == 1) GTEST_SKIP();
  const Ddp ddp(model);
  optim::Sgd sgd(model.parameters(), {.lr = 1});
  if (rank == last) {
    (x * 2).backward();
    sgd.step();
  }
  EXPECT_GROUP_ERROR((a * x).backward(), "out of step", last_rank + " has taken 1");
}

TEST_F(Reducer, ASynchronisedGradientRefusesToBeDifferentiated) {
  const Ddp ddp(model);
  (a * a * x).backward({.create_graph = true});
  EXPECT_TRUE(near(a.grad(), 6 * mean_x));
  EXPECT_ERROR(grad({a.grad() * a}, {a}), "'a' cannot be differentiated");
  model.zero_grad();
}

// ---- Buckets

struct Mlp : nn::Sequential {
  Mlp() {
    for (int layer = 0; layer < 3; ++layer) {
      append<nn::Linear>(32, 32);
      append<nn::Tanh>();
    }
  }
};
constexpr std::size_t layer_bytes = sizeof(float) * 33 * 32;

TEST_F(Reducer, InSteadyStateEachBucketIsOneExchangeAndNothingIsAllocated) {
  Mlp mlp;
  mlp.append<nn::BatchNorm1d>(32);
  const Ddp ddp(mlp, world, {.bucket_bytes = layer_bytes, .checksum_interval = 1});
  optim::Sgd sgd(mlp.parameters(), {.lr = 0.1, .momentum = 0.9});
  std::optional<MemoryStats> before;
  for (int step = 0; step < 8; ++step) {
    if (step == 4) before = memory_stats();
    sgd.zero_grad();
    mlp.forward(randn({4, 32})).pow(3).mean().backward();
    sgd.step();
    if (step == 0) continue;
    const StepStats stats = ddp.last_step();
    EXPECT_GE(stats.buckets, 3);
    EXPECT_EQ(stats.exchanges, stats.buckets);
    EXPECT_EQ(stats.collectives, stats.buckets);
    EXPECT_EQ(stats.sent_during_backward, stats.buckets - 1);
  }
  EXPECT_EQ(memory_stats().system_allocations, before->system_allocations);
  for (const auto& [name, values] : mlp.state_dict()) {
    EXPECT_TRUE(same_on_every_rank(Tensor(values))) << name;
  }
}

TEST_F(Reducer, ForwardDoesNotCommunicate) {
  nn::BatchNorm1d norm(2);
  const Ddp ddp(norm);
  for (int turn = 0; turn < rank; ++turn) norm.forward(randn({4, 2}));
  world.barrier();
  norm.forward(randn({4, 2})).sum().backward();
  EXPECT_TRUE(near(norm.bias.grad(), 4));
  EXPECT_TRUE(same_on_every_rank(norm.running_mean));
}

TEST_F(Reducer, GradientsAreWrittenStraightIntoTheirBucket) {
  nn::Linear layer(256, 256);
  const Ddp ddp(layer);
  for (int step = 0; step < 3; ++step) {
    layer.zero_grad();
    const Tensor loss = layer.forward(ones({2, 256})).sum();
    reset_peak_memory();
    const std::size_t before = memory_stats().peak_bytes;
    loss.backward();
    const std::size_t extra = memory_stats().peak_bytes - before;
    EXPECT_TRUE(near(layer.weight.grad(), 2));
    if (step == 0) continue;  // The buckets may move.
    EXPECT_LT(extra, Array(layer.weight).nbytes() / 2);
  }
}

TEST_F(Reducer, AFrozenBackboneHasNoBucket) {
  Mlp mlp;
  const Tensors parameters = mlp.parameters();
  const Ddp ddp(mlp);
  const auto bucket_bytes_of_a_step = [&] {
    mlp.forward(ones({1, 32})).sum().backward();
    return ddp.last_step().bucket_bytes;
  };
  EXPECT_EQ(bucket_bytes_of_a_step(), 3 * layer_bytes);
  for (int index = 0; index < 4; ++index) parameters[index].requires_grad_(false);
  bucket_bytes_of_a_step();
  EXPECT_EQ(bucket_bytes_of_a_step(), layer_bytes);

  Mlp frozen;
  for (int index = 0; index < 4; ++index) frozen.parameters()[index].requires_grad_(false);
  const Ddp from_the_start(frozen);
  frozen.forward(ones({1, 32})).sum().backward();
  EXPECT_EQ(from_the_start.last_step().bucket_bytes, layer_bytes);
}

TEST_F(Reducer, BucketsAreRebuiltOnceInTheOrderThatRankZeroSaw) {
  std::string order;
  const auto note_order = [&](const GradientBucket& bucket, const Group& group) {
    order += bucket.slots[0].name;
    group.all_reduce(bucket.flat);
  };
  Ddp ddp(model, world, {.bucket_bytes = 1, .bucket_hook = note_order});
  ddp.backward({}, 0);  // It shows no order.
  for (int step = 0; step < 3; ++step) {
    model.zero_grad();
    (rank == 0 && step == 0 ? a * (b * x) : b * (a * x)).backward();
    EXPECT_TRUE(near(a.grad(), 3 * mean_x));
  }
  EXPECT_EQ(order, "babaabab");
}

TEST_F(Reducer, ALoadedHistoryNeedsNoLearning) {
  const Tensor buffer = model.register_buffer("buffer", zeros({}, float64));
  const auto step = [&] {
    model.zero_grad();
    buffer.add_(1);
    const auto times_a = [&](const Tensor& in) { return a * in; };
    reentrant_checkpoint(times_a, reentrant_checkpoint(times_a, b * x)).backward();
  };
  std::map<std::string, Array> saved;
  {
    const Ddp ddp(model, world, one_each);
    step();
    EXPECT_GT(ddp.last_step().exchanges, 2);
    saved = ddp.state_dict();
  }
  model.zero_grad();
  Ddp ddp(model, world, one_each);
  ddp.load_state_dict(saved);
  for (const auto& [name, values] : ddp.state_dict()) EXPECT_TRUE(same(values, saved.at(name)));
  step();
  EXPECT_EQ(ddp.last_step().exchanges, 2);
  EXPECT_EQ(ddp.last_step().sent_during_backward, 1);
  EXPECT_TRUE(near(a.grad(), 18 * mean_x));

  if (rank == last) saved["parameters"] = saved["parameters"].slice(0, 0, 1);
  EXPECT_ERROR(ddp.load_state_dict(saved), last_rank, "'parameters'", "[1, 7]", "[2, 7]");
}

TEST_F(Reducer, AHookReplacesTheCommunicationOfBucketsAlone) {
  const Tensor buffer = model.register_buffer("buffer", zeros({}, float64));
  const auto doubled_sum = [](const GradientBucket& bucket, const Group& group) {
    group.all_reduce(bucket.flat);
    Tensor(bucket.flat).mul_(2);
  };
  Ddp ddp(model, world, {.bucket_bytes = 1, .bucket_hook = doubled_sum});
  for (int step = 0; step < 3; ++step) {
    model.zero_grad();
    buffer.fill_(x_on(rank));
    ddp.backward(a * b * x, rank == last ? 5 : 0);
    EXPECT_TRUE(near(a.grad(), 6 * x_on(last)));
    EXPECT_TRUE(near(b.grad(), 6 * x_on(last)));
    EXPECT_TRUE(near(buffer, mean_x));
  }
  EXPECT_EQ(ddp.last_step().exchanges, 4) << "the hook's two, the total count and the ledger";
}

TEST_F(Reducer, AHookThatThrowsReleasesEveryRank) {
  const auto failing = [&](const GradientBucket& bucket, const Group& group) {
    if (rank == last) throw Error("bad hook");
    group.all_reduce(bucket.flat);
  };
  const Ddp ddp(model, world, {.bucket_hook = failing});
  EXPECT_ERROR((a * x).backward(), "bad hook");
  world.barrier();
}

TEST_F(Reducer, ABucketIsReducedOnEveryRankBeforeBackwardEnds) {
  std::promise<double> first_bucket;
  const auto report = [&](const GradientBucket& bucket, const Group& group) {
    group.all_reduce(bucket.flat);
    if (bucket.index == 0) first_bucket.set_value(bucket.flat.item<double>());
  };
  const Ddp ddp(model, world, {.bucket_bytes = 1, .bucket_hook = report});
  double seen = 0;
  const auto wait_for_it = [&] {
    std::future<double> result = first_bucket.get_future();
    ASSERT_EQ(result.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    seen = result.get();
    world.barrier();
  };
  (b * on_the_way_back(a * x, wait_for_it)).backward();
  EXPECT_NEAR(seen, 3 * mean_x, 1e-10);
  EXPECT_EQ(ddp.last_step().sent_during_backward, 1);
}

TEST_F(Reducer, EachDtypeHasItsOwnBuckets) {
  nn::Module mixed;
  Tensor loss = zeros({}, float64);
  for (const Dtype dtype : {Dtype::float16, Dtype::float64, Dtype::bfloat16, Dtype::float32}) {
    mixed.register_parameter(std::string(to_string(dtype)), ones({3}, {dtype, home}));
  }
  const Ddp ddp(mixed);
  for (const Tensor& weight : mixed.parameters()) loss = loss + weight.to(Dtype::float64).sum() * x;
  loss.backward();
  EXPECT_EQ(ddp.last_step().buckets, 4);
  for (const Tensor& weight : mixed.parameters()) {
    EXPECT_TRUE(same(weight.grad(), Array::full({3}, mean_x, weight.dtype())));
  }
}

// ---- Several models

TEST_F(Reducer, ARankWithNoDataJoinsEachOfTwoModelsInTurn) {
  Weights other;
  Ddp first(model);
  Ddp second(other);
  if (rank == 0) {
    first.backward(a * other.a * x, 7);
  } else if (home.kind() == Device::Kind::cuda) {
    // On GPUs the wrappers take turns, so only the documented order works.
    first.backward({}, 0);
    second.backward({}, 0);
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
