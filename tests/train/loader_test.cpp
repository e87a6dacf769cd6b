#include <atomic>
#include <functional>
#include <stdexcept>
#include <thread>

#include <lockstep/train/loader.h>

#include "counting.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

/// Counting, which first shows each request to `watch`.
class Watched : public Counting {
 public:
  using Watch = std::function<void(std::span<const std::int64_t>)>;
  Watched(std::int64_t size, Watch watch) : Counting(size), watch_(std::move(watch)) {}

  Batch batch(std::span<const std::int64_t> indices) const override {
    watch_(indices);
    return Counting::batch(indices);
  }

 private:
  Watch watch_;
};

/// Random inputs, and no targets.
class Noise : public Dataset {
 public:
  std::int64_t size() const override { return 8; }
  Batch batch(std::span<const std::int64_t> indices) const override {
    return {.inputs = rand({std::ssize(indices)}), .size = std::ssize(indices)};
  }
};

std::vector<float> inputs_of(const Batch& batch) { return batch.inputs.to_vector<float>(); }

TEST(Loader, ReadsALittleAheadOnAThreadOfItsOwn) {
  std::atomic<int> calls = 0;
  const auto watch = [&, caller = std::this_thread::get_id()](auto) {
    EXPECT_NE(std::this_thread::get_id(), caller);
    ++calls;
    calls.notify_one();
  };
  {
    Loader loader(std::make_shared<Watched>(100, watch), {});
    loader.load(0);
    for (int seen = calls; seen < 3; seen = calls) calls.wait(seen);
    EXPECT_EQ(loader.position().step, 1);
    loader.load(1);
  }
  EXPECT_LE(calls, 4);
}

TEST(Loader, StartsAnywhereAndJumps) {
  const auto data = std::make_shared<Counting>(10);
  Loader in_order(data, {.batch_size = 4, .seed = 5});
  std::vector<std::vector<float>> expected(9);
  for (int step = 0; step < 9; ++step) expected[step] = inputs_of(in_order.load(step));

  Loader jumping(data, {.batch_size = 4, .seed = 5});
  for (int round = 0; round < 50; ++round) {
    for (const int step : {7, 8, 0, 0, 2, 1, 2, 3, 5}) {
      ASSERT_EQ(inputs_of(jumping.load(step)), expected[step]);
    }
    ASSERT_EQ(jumping.load_shards(6, 3).size(), 3);
  }
}

TEST(Loader, SaysWhereItIs) {
  Loader loader(std::make_shared<Counting>(10), {.batch_size = 4});
  EXPECT_EQ(loader.position(), DataPosition());
  loader.load(2);
  EXPECT_EQ(loader.position(), (DataPosition{.epoch = 1, .step = 3, .samples = 10}));
  loader.load(7);
  EXPECT_EQ(loader.position(), (DataPosition{.epoch = 2, .step = 8, .samples = 28}));
}

TEST(Loader, ThrowsWhatTheDatasetThrewAtItsStep) {
  const auto fail_at_two = [](auto indices) {
    if (indices[0] == 2) throw std::out_of_range("sample 2");
  };
  Loader loader(std::make_shared<Watched>(5, fail_at_two), {.shuffle = false});
  loader.load(0);
  loader.load(1);
  EXPECT_THROW(loader.load(2), std::out_of_range);
  EXPECT_EQ(loader.position().step, 2);
  EXPECT_THROW(loader.load(2), std::out_of_range);
  EXPECT_EQ(inputs_of(loader.load(3))[0], 3);
}

TEST(Loader, ADatasetsDrawsRepeatAndLeaveTheDefaultGeneratorAlone) {
  manual_seed(1);
  const auto undisturbed = rand({4}).to_vector<float>();
  manual_seed(1);
  const auto data = std::make_shared<Noise>();
  Loader loader(data, {.batch_size = 4});
  const auto first = inputs_of(loader.load(0));
  const auto second = inputs_of(loader.load(1));
  EXPECT_EQ(rand({4}).to_vector<float>(), undisturbed);

  EXPECT_NE(first, second);
  EXPECT_NE(first, undisturbed);
  EXPECT_EQ(inputs_of(Loader(data, {.batch_size = 4}).load(1)), second);
  EXPECT_NE(inputs_of(Loader(data, {.batch_size = 4, .seed = 1}).load(1)), second);
  const auto shards = loader.load_shards(0, 2);
  EXPECT_NE(inputs_of(shards[0]), inputs_of(shards[1]));
}

TEST(Loader, RefusesWhatCannotBeLoaded) {
  struct Sizeless : Noise {
    Batch batch(std::span<const std::int64_t>) const override { return {}; }
  };
  Loader loader(std::make_shared<Sizeless>(), {.batch_size = 3});
  EXPECT_ERROR(loader.load(0), "3 samples", "size 0");
  EXPECT_ERROR(loader.load(-1), "step -1");
  EXPECT_ERROR(loader.load_shards(0, 0), "0 shards");
  EXPECT_ERROR(Loader(nullptr, {}), "null");
}

}  // namespace
}  // namespace lockstep::train
