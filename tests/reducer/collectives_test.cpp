// Each rank checks its part against one process that holds every rank's tensor.
#include <numeric>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

class ReducerCollectives : public OnEveryRank {
 public:
  using Distributed = std::function<Tensor(const Tensor& own)>;
  using Alone = std::function<Tensor(const Tensors& all, int on)>;

  /// Compares the value, and the first two derivatives of the sum of the ranks' losses.
  void check(const std::function<Shape(int)>& shape_on, const Distributed& distributed,
             const Alone& alone) const {
    const auto input_on = [&](int on) { return waves(shape_on(on), on).requires_grad_(); };
    const auto loss_on = [](int on, const Tensor& output) {
      return (output.pow(3) * waves(output.shape(), on + 0.5)).sum();
    };
    Tensors all;
    for (int on = 0; on < size; ++on) all.push_back(input_on(on));
    Tensor total = zeros({}, float64);
    for (int on = 0; on < size; ++on) total = total + loss_on(on, alone(all, on));
    for (const Tensor& input : all) total = total + 0 * input.pow(3).sum();
    const Tensors slopes = grad({total}, all, {.create_graph = true});
    Tensor penalty = zeros({}, float64);
    for (const Tensor& slope : slopes) penalty = penalty + slope.pow(2).sum();
    penalty.backward();

    const Tensor own = input_on(rank);
    const Tensor output = distributed(own);
    EXPECT_TRUE(near(output, alone(all, rank)));
    const Tensor slope = grad({loss_on(rank, output)}, {own}, {.create_graph = true})[0];
    EXPECT_TRUE(near(slope, slopes[rank]));
    slope.pow(2).sum().backward();
    EXPECT_TRUE(near(own.grad(), all[rank].grad()));
  }

  /// Rank 1's part is empty.
  static Shape uneven(int on) { return {2, (on + 2) % 3}; }
  Shape whole() const { return {2, size + 1}; }
  Tensor part_of(const Tensor& joined, int on) const {
    return joined.slice(1, on == 0 ? 0 : on + 1, on + 2);
  }
};

TEST_F(ReducerCollectives, AllGather) {
  check(
      uneven, [&](const Tensor& own) { return all_gather(own, world, -1); },
      [](const Tensors& all, int) { return cat(all, 1); });
}

TEST_F(ReducerCollectives, AllGatherOfScalars) {
  check([](int) { return Shape{}; }, [&](const Tensor& own) { return all_gather(own, world); },
        [](const Tensors& all, int) { return stack(all); });
}

TEST_F(ReducerCollectives, AllReduce) {
  check([&](int) { return whole(); }, [&](const Tensor& own) { return all_reduce(own, world); },
        [](const Tensors& all, int) { return stack(all).sum(0); });
}

TEST_F(ReducerCollectives, ReduceScatter) {
  check([&](int) { return whole(); },
        [&](const Tensor& own) { return reduce_scatter(own, world, 1); },
        [&](const Tensors& all, int on) { return part_of(stack(all).sum(0), on); });
}

TEST_F(ReducerCollectives, Gather) {
  check(
      uneven, [&](const Tensor& own) { return gather(own, world, last, 1); },
      [&](const Tensors& all, int on) {
        return on == last ? cat(all, 1) : zeros({2, 0}, float64);
      });
}

TEST_F(ReducerCollectives, Scatter) {
  check([&](int) { return whole(); },
        [&](const Tensor& own) { return scatter(own, world, last, 1); },
        [&](const Tensors& all, int on) { return part_of(all[last], on); });
}

TEST_F(ReducerCollectives, OneRankThatRequiresGradMakesAllRecord) {
  const Tensor source = ones({size}, float64).requires_grad_(rank == 0);
  (all_reduce(source, world).sum() * (rank + 1)).backward();
  EXPECT_TRUE(rank == 0 ? near(source.grad(), size * (size + 1) / 2.0)
                        : near(source.grad(), Tensor()));

  source.set_grad({});
  (scatter(rank == 0 ? source : Tensor(), world, 0).sum() * rank).backward();
  EXPECT_TRUE(near(source.grad(), rank == 0 ? arange(size) : Tensor()));
}

template <class Norm>
struct Network : nn::Module {
  Network() {
    to(Dtype::float64);
    to(home);
  }
  Tensor forward(const Tensor& input) { return tanh(norm.forward(tanh(first.forward(input)))); }

  nn::Conv1d& first = add<nn::Conv1d>("first", 2, 3, 1);
  Norm& norm = add<Norm>("norm", 3);
};

TEST_F(ReducerCollectives, SyncBatchNormMatchesOneProcessOnUnevenAndEmptyParts) {
  Network<nn::SyncBatchNorm> shared;
  DistributedDataParallel ddp(shared, world, {.bucket_bytes = 1});
  Network<nn::BatchNorm1d> alone;
  alone.load_state_dict(shared.state_dict());

  for (int step = 0; step < 6; ++step) {
    SCOPED_TRACE(step);
    std::vector<std::int64_t> counts(size);
    for (int on = 0; on < size; ++on) counts[on] = size == 1 ? 3 : (on + step) % 3 * 2;
    const Tensor batch = waves({std::reduce(counts.begin(), counts.end()), 2, 5}, step);
    alone.zero_grad();
    const Tensor expected = alone.forward(batch);
    expected.pow(3).mean().backward();

    shared.zero_grad();
    const Tensor own = batch.split_with_sizes(counts)[rank];
    const auto forward = [&](const Tensor& input) { return shared.forward(input); };
    const Tensor output = step < 3 ? forward(own) : builtin_checkpoint(forward, own);
    ddp.backward(output.pow(3).mean(), static_cast<double>(counts[rank]));

    EXPECT_TRUE(near(output, expected.split_with_sizes(counts)[rank]));
    for (std::size_t index = 0; index < alone.parameters().size(); ++index) {
      EXPECT_TRUE(near(shared.parameters()[index].grad(), alone.parameters()[index].grad()));
    }
    for (const auto& [name, values] : shared.state_dict()) {
      EXPECT_TRUE(near(Tensor(values), Tensor(alone.state_dict().at(name)))) << name;
      EXPECT_TRUE(same_on_every_rank(Tensor(values))) << name;
    }
  }
}

TEST_F(ReducerCollectives, SyncBatchNormWorksInFloat32AndIsLocalInEvaluation) {
  nn::SyncBatchNorm shared(3);
  nn::BatchNorm1d alone(3);
  shared.to(home);
  alone.to(home);
  const Tensor batch = waves({size, 2, 3}, 0).to(Dtype::float32) + 100;
  const Tensor output = shared.forward(batch.select(0, rank));
  const Tensor expected = alone.forward(batch.flatten(0, 1)).reshape(batch.shape());
  EXPECT_EQ(output.dtype(), Dtype::float32);
  EXPECT_TRUE(near(output, expected.select(0, rank), 1e-3));

  shared.eval();
  alone.eval();
  if (rank != last) return;
  EXPECT_TRUE(near(shared.forward(batch.select(0, 0)), alone.forward(batch.select(0, 0)), 1e-4));
}

TEST_F(ReducerCollectives, ARankWithNoDataRepeatsTheCollectivesOfACheckpoint) {
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", ones({}, float64));
  DistributedDataParallel ddp(model);
  const auto inner = [&](const Tensor& data) { return all_reduce(data, world); };
  const auto outer = [&](const Tensor& data) { return builtin_checkpoint(inner, data) * weight; };
  ddp.backward(builtin_checkpoint(outer, ones({}, float64)), rank == 0 ? 1 : 0);
  EXPECT_TRUE(near(weight.grad(), size));
}

TEST_F(ReducerCollectives, BucketsWaitForTheModelsOwnCollectives) {
  nn::Linear layer(2, 2);
  const DistributedDataParallel ddp(layer, world, {.bucket_bytes = 1});
  const Tensor input = ones({1, 2}).requires_grad_();
  std::size_t sent_before_it = 1;
  const auto note = [&] { sent_before_it = ddp.last_step().sent_during_backward; };
  layer.forward(on_the_way_back(all_gather(input, world), note)).sum().backward();
  EXPECT_EQ(sent_before_it, 0);
  EXPECT_TRUE(near(layer.weight.grad(), size));
}

TEST_F(ReducerCollectives, AFailureReleasesRanksThatWaitInTheModelsCollective) {
  for (const bool use_thread : {true, false}) {
    const Group group = detail::duplicate_with(world, {.use_thread = use_thread});
    nn::Linear layer(2, 2);
    const DistributedDataParallel ddp(layer, group);
    const Tensor loss = on_the_way_back(all_gather(layer.forward(ones({1, 2})), group), [&] {
                          if (rank == last) throw Error("out of luck");
                        }).sum();
    EXPECT_ERROR(loss.backward(), "out of luck");
    world.barrier();
  }
}

}  // namespace
}  // namespace lockstep::test
