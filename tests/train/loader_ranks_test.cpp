#include <functional>

#include <lockstep/lockstep.h>

#include "counting.h"
#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

/// Counting, with a random number in place of each 1.
class Augmented : public Counting {
 public:
  using Counting::Counting;
  Batch batch(std::span<const std::int64_t> indices) const override {
    Batch batch = Counting::batch(indices);
    Array(batch.inputs).slice(1, 1, 2).copy_(rand({batch.size, 1}));
    return batch;
  }
};

TEST(Train, AShardIsTheSameOnAnyNumberOfRanks) {
  const Group world = Group::world();
  const auto data = std::make_shared<Augmented>(13);
  Loader shared(data, {.batch_size = 10});
  Loader alone(data, {.batch_size = 10}, "cpu", world.split(world.rank()));
  for (const int shards : {1, 2, 8}) {
    for (int step = 0; step < 4; ++step) {
      const auto all = alone.load_shards(step, shards);
      const auto own = shared.load_shards(step, shards);
      const int first = shards * world.rank() / world.size();
      ASSERT_EQ(own.size(), shards * (world.rank() + 1) / world.size() - first);
      for (std::size_t shard = 0; shard < own.size(); ++shard) {
        EXPECT_EQ(own[shard].inputs.to_vector<float>(),
                  all[first + shard].inputs.to_vector<float>());
      }
    }
  }
}

TEST(Train, NoSampleIsRepeatedOrDroppedEvenWithFewerThanRanks) {
  const Group world = Group::world();
  nn::Linear model(2, 2);
  for (const int samples : {1, 2, 7}) {
    Loader loader(std::make_shared<Counting>(samples), {.batch_size = 5});
    const Array seen = Array::zeros({2, samples}, Dtype::int64);
    const auto tally = [&](int row, const Batch& batch) {
      for (const int index : Array(batch.inputs).select(1, 0).to_vector<int>()) {
        ++seen.data<std::int64_t>()[row * samples + index];
      }
    };
    for (int step = 0; step < loader.steps_per_epoch(); ++step) {
      tally(0, loader.load(step));
      for (const Batch& shard : loader.load_shards(step, 8)) tally(1, shard);
    }
    world.all_reduce(seen);
    EXPECT_EQ(seen.to_vector<int>(), std::vector<int>(seen.numel(), 1));
    EXPECT_EQ(evaluate(model, std::identity(), loader).count, samples);
  }
}

TEST(Train, OnlyRankZeroWritesMetrics) {
  const test::Scratch scratch;
  Metrics(scratch / "run").write(0, "loss", 1);
  EXPECT_EQ(std::filesystem::is_empty(scratch.path()), Group::world().rank() != 0);
}

}  // namespace
}  // namespace lockstep::train
