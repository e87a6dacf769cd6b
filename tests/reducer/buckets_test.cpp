#include <future>
#include <optional>

#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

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

TEST_F(Reducer, AnEarlierGradMayBeTheInputOfItsOwnLayer) {
  const auto gradients = [](bool wrapped) {
    nn::Module module;
    const Tensor w = module.register_parameter("w", waves({300, 300}, 0) / 20);
    const Tensor bias = module.register_parameter("bias", waves({300}, 1));
    std::optional<Ddp> ddp;
    if (wrapped) ddp.emplace(module);
    const Tensor data = waves({300, 300}, 2);
    Tensors kept;
    for (const bool uses_bias : {false, true}) {
      for (int step = 0; step < 2; ++step) {
        module.zero_grad();
        tanh(linear(data, w, bias)).mean().backward();
      }
      const Tensor input = uses_bias ? bias.grad().expand({300, 300}) : w.grad();
      (linear(input, w, bias) * data).sum().backward();
      kept.push_back(w.grad().clone());
    }
    return kept;
  };
  const Tensors expected = gradients(false);
  const Tensors found = gradients(true);
  EXPECT_TRUE(near(found[0], expected[0]));
  EXPECT_TRUE(near(found[1], expected[1]));
}

TEST_F(Reducer, AnEarlierGradMayBeAnOperandWhileItsBucketLeaves) {
  const auto gradient = [&](bool wrapped, bool is_local, bool clears) {
    nn::Module module;
    const Tensor first = module.register_parameter("first", waves({4}, 0));
    const Tensor w = module.register_parameter("w", waves({4, 4}, 1));
    const Tensor bias = module.register_parameter("bias", waves({4}, 2));
    std::optional<Ddp> ddp;
    if (wrapped) ddp.emplace(module, world, one_each);
    const auto loss_with = [&](const Tensor& matrix) {
      return linear(waves({8, 4}, 3) * first, matrix, bias).sum();
    };
    for (int step = 0; step < 2; ++step) {
      module.zero_grad();
      loss_with(w).backward();
    }
    if (wrapped && is_local) {
      module.zero_grad();
      const auto local = ddp->no_sync();
      loss_with(w).backward();
    }
    const Tensor loss = loss_with(w.grad().transpose(0, 1));
    if (clears) module.zero_grad();
    loss.backward();
    return first.grad();
  };
  for (const bool is_local : {false, true}) {
    for (const bool clears : {false, true}) {
      EXPECT_TRUE(near(gradient(true, is_local, clears), gradient(false, is_local, clears)));
    }
  }
}

TEST_F(Reducer, AGradThatIsKeptOutlivesItsStep) {
  const Ddp ddp(model);
  Tensors kept;
  for (int step = 0; step < 4; ++step) {
    model.zero_grad();
    (a * x * step).backward();
    kept.push_back(a.grad().detach());
  }
  for (int step = 0; step < 4; ++step) EXPECT_TRUE(near(kept[step], step * mean_x));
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
    EXPECT_TRUE(near(buffer, x_on(last))) << "the others have no samples";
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

}  // namespace
}  // namespace lockstep::test
