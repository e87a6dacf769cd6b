#include <tuple>

#include "reducer/fixtures.h"
#include "support/devices.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

/// `rare` is used only by a replica whose first value is above 100.
struct TwoHeads : nn::Module {
  std::tuple<Tensor, Tensors> forward(const Tensor& x, const Tensor& shift, double gain) {
    ++calls;
    total.add_(x.detach().sum());
    Tensor hidden =
        builtin_checkpoint([this](const Tensor& in) { return tanh(matmul(in, first)); }, x);
    hidden = reentrant
                 ? reentrant_checkpoint([this](const Tensor& in) { return in * second; }, hidden)
                 : hidden * second;
    if (x.numel() > 0 && x.flatten().select(0, 0).item<double>() > 100) hidden = hidden + rare;
    return {hidden * gain + shift, {hidden.sum(1), is_training() ? x : -x}};
  }

  Tensor first = register_parameter("first", waves({3, 2}, 1));
  Tensor second = register_parameter("second", waves({2}, 2));
  Tensor rare = register_parameter("rare", waves({2}, 3));
  Tensor total = register_buffer("total", zeros({}, float64));
  bool reentrant = false;
  int calls = 0;
};

Tensor loss_of(const std::tuple<Tensor, Tensors>& outputs) {
  return std::get<0>(outputs).pow(2).mean() + sin(std::get<1>(outputs)[0]).mean();
}

class ReducerDataParallel : public OnEveryRank {
 public:
  std::unique_ptr<TwoHeads> make() {
    auto fresh = std::make_unique<TwoHeads>();
    fresh->reentrant = reentrant;
    made.push_back(fresh.get());
    return fresh;
  }
  Tensor loss_on(const Tensor& x) { return loss_of(parallel.forward(x, CopiedWhole{shift}, 2.0)); }
  static Tensor rows_of(int other, int count) { return waves({count, 3}, other); }

  bool reentrant = false;
  std::vector<TwoHeads*> made;
  const Tensor shift = waves({2}, 4);
  const Device third = device(1) != device(0) ? device(1) : "cpu:3";  // There may be one GPU.
  DataParallel<TwoHeads> parallel{
      [this] { return make(); }, {device(0), "cpu:2", third}, world, {.bucket_bytes = 1}};
  TwoHeads& module = parallel.module();
  TwoHeads alone;
};

TEST_F(ReducerDataParallel, TrainsAsOneProcessOnAllTheData) {
  optim::Sgd optimizer(module.parameters(), {.lr = 0.5});
  optim::Sgd alone_optimizer(alone.parameters(), {.lr = 0.5});
  for (int step = 0; step < 8; ++step) {
    const auto count_on = [&](int other) { return other == 0 ? step + 1 : (step + other) % 5; };
    for (TwoHeads* each : made) each->reentrant = step % 2 == 1;
    for (TwoHeads* each : {&module, &alone}) each->second.requires_grad_(step % 3 != 2);
    optimizer.zero_grad();
    parallel.backward(loss_on(rows_of(rank, count_on(rank))), count_on(rank));
    optimizer.step();

    Tensors all;
    for (int other = 0; other < size; ++other) all.push_back(rows_of(other, count_on(other)));
    alone_optimizer.zero_grad();
    loss_of(alone.forward(cat(all), shift, 2)).backward();
    alone_optimizer.step();
    EXPECT_TRUE(near(module.first.grad(), alone.first.grad())) << step;
    EXPECT_TRUE(near(module.second.grad(), alone.second.grad())) << step;
    EXPECT_FALSE(module.rare.grad().defined());
  }
  EXPECT_TRUE(same_on_every_rank(module.first.detach().to(Device())));
  EXPECT_EQ(made.size(), 3);
}

TEST_F(ReducerDataParallel, AParameterThatOneReplicaUsesGetsItsShare) {
  const auto batch_of = [&](int other) {
    Tensor x = rows_of(other, 3);
    if (other == last) x.select(0, 2).fill_(101);
    return x;
  };
  {
    const auto local = parallel.no_sync();
    loss_on(batch_of(rank)).backward();
    EXPECT_EQ(module.rare.grad().defined(), rank == last);
  }
  loss_on(batch_of(rank)).backward();
  (loss_of(alone.forward(batch_of(last).slice(0, 2, 3), shift, 2)) * 2 / (3 * size)).backward();
  EXPECT_TRUE(near(module.rare.grad(), alone.rare.grad()));
}

TEST_F(ReducerDataParallel, GradHooksAndInputsSeeTheWholeBatch) {
  const Tensor x = rows_of(0, 5).requires_grad_();
  const auto penalty_slopes = [&](const Tensor& loss, const Tensor& weight) {
    const Tensors slopes = grad({loss}, {x, weight}, {.create_graph = true});
    return grad({slopes[0].pow(2).sum() + slopes[1].pow(2).sum().to(home)}, {x, weight});
  };
  const Tensors expected = penalty_slopes(loss_of(alone.forward(x, shift, 2)), alone.first);
  const Tensors found = penalty_slopes(loss_on(x), module.first);
  EXPECT_TRUE(near(found[0], expected[0]));
  EXPECT_TRUE(near(found[1], expected[1]));

  module.first.register_hook([](const Tensor& gradient) { return gradient * 0 + 1; });
  loss_on(x).backward();
  EXPECT_TRUE(near(module.first.grad(), 1));
}

TEST_F(ReducerDataParallel, BuffersAreAveragedOverAllReplicasAndThenFollowed) {
  for (int step = 1; step <= 2; ++step) {
    loss_on(full({4, 3}, rank + 1, float64)).backward();  // Two rows, one and one.
    EXPECT_TRUE(near(module.total, step * mean_of([](int other) { return 4.0 * (other + 1); })));
  }
  module.total.fill_(10);
  const NoGrad unrecorded;
  loss_on(ones({1, 3}, float64));
  EXPECT_TRUE(near(module.total, 13));  // The two replicas that got no row have no say.
}

TEST_F(ReducerDataParallel, ReplicasFollowModesAndAreCopiedOnlyAfterAChange) {
  const Tensor x = rows_of(0, 2);
  module.eval();
  EXPECT_TRUE(near(std::get<1>(parallel.forward(x, CopiedWhole{shift}, 1.0))[1], -x));
  EXPECT_EQ((std::vector{made[0]->calls, made[1]->calls, made[2]->calls}), (std::vector{1, 1, 0}));
  const std::uint64_t version = Array(made[1]->first).version();
  loss_on(x);
  EXPECT_EQ(Array(made[1]->first).version(), version);
}

TEST_F(ReducerDataParallel, BucketsLeaveWhileEveryReplicaIsStillAtWork) {
  loss_on(rows_of(rank, 3)).backward();
  std::vector<std::string> order;
  const BackwardObserver observer([&](const BackwardEvent& event) {
    const std::string name = event.function.name();
    if (event.grad_inputs != nullptr && (name == "AccumulateGrad" || name == "matmul"))
      order.push_back(name);
  });
  loss_on(rows_of(rank, 3)).backward();
  EXPECT_EQ(order, (std::vector<std::string>{"AccumulateGrad", "matmul", "matmul", "matmul",
                                             "AccumulateGrad"}));
  EXPECT_GE(parallel.last_step().sent_during_backward, 1);
  EXPECT_EQ(parallel.last_step().collectives, 3);
}

TEST_F(ReducerDataParallel, WorksInsideACheckpoint) {
  const Tensor x = rows_of(0, 5);
  const auto segment = [&](const Tensors& in) { return Tensors{loss_on(in[0])}; };
  for (int step = 0; step < 3; ++step) {
    module.zero_grad();
    alone.zero_grad();
    checkpoint(segment, {x})[0].backward();
    loss_of(alone.forward(x, shift, 2)).backward();
    EXPECT_TRUE(near(module.first.grad(), alone.first.grad())) << step;
    EXPECT_TRUE(near(module.second.grad(), alone.second.grad())) << step;
    for (TwoHeads* each : {&module, &alone}) optim::Sgd(each->parameters(), {.lr = 0.5}).step();
  }
}

TEST_F(ReducerDataParallel, ReplicasAgreeOnTheirBuffersInEvaluation) {
  std::vector<nn::BatchNorm1d*> norms;
  const auto make_norm = [&] {
    auto norm = std::make_unique<nn::BatchNorm1d>(1);
    norms.push_back(norm.get());
    return norm;
  };
  DataParallel<nn::BatchNorm1d> first(make_norm, {device(0), "cpu:2"});
  DataParallel<nn::BatchNorm1d> moved = std::move(first);
  moved.forward(tensor({1, 2, 4, 8}, {4, 1}));
  moved.forward(tensor({1, 2}, {1, 1, 2}));  // Only the first replica counts this batch.
  moved.module().eval();
  const Tensor outputs = moved.forward(ones({2, 1}));
  EXPECT_TRUE(near(outputs.select(0, 0), outputs.select(0, 1), 1e-6));
  EXPECT_EQ(norms[1]->num_batches_tracked.item<int>(), 2);
}

TEST_F(ReducerDataParallel, ReplicasDrawTheirOwnDropoutMasks) {
  DataParallel<nn::Dropout> drop([] { return std::make_unique<nn::Dropout>(); },
                                 {device(0), "cpu:2"});
  const Tensor masks = drop.forward(ones({2, 64}));
  EXPECT_NE(masks.select(0, 0).to_vector<int>(), masks.select(0, 1).to_vector<int>());
}

TEST_F(ReducerDataParallel, RefusesWhatItCannotDivide) {
  EXPECT_ERROR(parallel.forward(rows_of(0, 5), shift, 1.0), "[5, 3]", "[2]", "CopiedWhole");
  int width = 0;
  const auto grows = [&] { return std::make_unique<nn::Linear>(1, ++width); };
  EXPECT_ERROR(DataParallel<nn::Linear>(grows, {"cpu:0", "cpu:1"}), "'weight'", "[1, 1]", "[2, 1]");
  EXPECT_ERROR(DataParallel<nn::Linear>(grows, {"cpu:1", "cpu:1"}), "cpu:1", "twice");
}

}  // namespace
}  // namespace lockstep::test
