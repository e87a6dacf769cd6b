// States that are written in slices, and read in slices.
#include <cstdlib>

#include <lockstep/base/file.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/train/state/snapshot.h>

#include "files/scratch.h"
#include "reducer/tied_net.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

/// The parameter says whether all the ranks see the folder.
class LargeStates : public testing::TestWithParam<bool> {
 public:
  void SetUp() override { setenv("LOCKSTEP_SAVE_BUFFER_MIB", "0", 1); }
  void TearDown() override {
    unsetenv("LOCKSTEP_SAVE_BUFFER_MIB");
    world.barrier();
  }

  /// Resumes, trains up to step `last`, saves, and returns the weights.
  Tensor job(const char* name, ParameterSharding sharding, int last, const Group& group) const {
    manual_seed(0);
    DataParallel<TiedNet> parallel([] { return std::make_unique<TiedNet>(); }, {home}, group,
                                   {.bucket_bytes = TiedNet::unit_bytes, .sharding = sharding});
    TiedNet& net = parallel.module();
    optim::Sharded<optim::AdamW> optimizer(parallel.wrapper(), net.parameters(),
                                           {.lr = 0.01, .eps = 1e-3});
    int own_number = group.rank();
    train::SavedState saved(folder / name, {}, group);
    saved.add("model", net);
    saved.add("optimizer", optimizer);
    saved.add("reducer", parallel.wrapper());
    saved.add("own_number", own_number);
    const auto first = static_cast<int>(saved.resume().value_or(0));
    net.train_steps(parallel.wrapper(), optimizer, first, last);
    saved.save(last);
    saved.wait();
    return net.all_weights();
  }

  const Group world = Group::world();
  const Scratch scratch;
  const fs::path folder =
      detail::all_gather_text(world, scratch.path()).at(GetParam() ? 0 : world.rank());
};

TEST_P(LargeStates, AShardedRunResumesToTheSameBits) {
  for (const auto sharding : {ParameterSharding::full, ParameterSharding::none}) {
    const std::string name = to_string(sharding);
    const Tensor unbroken = job((name + "-unbroken").c_str(), sharding, 4, world);
    job(name.c_str(), sharding, 2, world);
    EXPECT_TRUE(near(job(name.c_str(), sharding, 4, world), unbroken, 0)) << name;
  }
}

TEST_P(LargeStates, ShardedAndReplicatedRunsOpenEachOthersStates) {
  const Tensor unbroken = job("unbroken", ParameterSharding::none, 6, world);
  job("mixed", ParameterSharding::full, 2, world);
  job("mixed", ParameterSharding::none, 4, world);
  EXPECT_TRUE(near(job("mixed", ParameterSharding::full, 6, world), unbroken, 1e-5));
}

TEST_P(LargeStates, FewerRanksReadBackEveryValue) {
  const Tensor saved = job("states", ParameterSharding::full, 2, world);
  const bool stays = world.rank() == 0 || world.rank() + 1 < world.size();
  const Group fewer = world.split(stays ? 0 : 1);
  if (!stays) return;
  EXPECT_TRUE(near(job("states", ParameterSharding::full, 2, fewer), saved, 0));
  if (world.rank() != 0) return;
  const auto first = detail::read_state(folder / "states/step-000000002").arrays;
  const auto second = detail::read_state(folder / "states/step-000000002.1").arrays;
  EXPECT_GT(Tensor(first.at("optimizer/0.state.exp_avg_sq")).min().item<double>(), 0);
  for (const auto& [name, array] : first) {
    if (name.starts_with("reducer/")) continue;
    EXPECT_TRUE(same(second.at(name), array)) << name;
  }
}

TEST_P(LargeStates, TheFilesAreThoseOfASmallState) {
  setenv("LOCKSTEP_SAVE_BUFFER_MIB", "64", 1);
  job("copied", ParameterSharding::full, 1, world);
  setenv("LOCKSTEP_SAVE_BUFFER_MIB", "0", 1);
  job("direct", ParameterSharding::full, 1, world);
  if (world.rank() != 0) return;
  const auto manifest = [&](const char* name) {
    return detail::file_contents(folder / name / "step-000000001/manifest.json");
  };
  EXPECT_EQ(manifest("direct"), manifest("copied"));
}

TEST_P(LargeStates, AMachineWritesOnlyIfItHasTheFirstReplica) {
  if (world.size() % 2 != 0) GTEST_SKIP() << "The machines would differ.";
  const Group pairs = detail::duplicate_with(world, {.machine = world.rank() / 2});
  const Tensor saved = job("states", ParameterSharding::hybrid, 2, pairs);
  EXPECT_TRUE(near(job("states", ParameterSharding::none, 2, pairs), saved, 0));
}

TEST_P(LargeStates, ASavesMemoryDoesNotGrowWithTheModel) {
  nn::Module model;
  for (const char* name : {"a", "b", "c"}) model.register_parameter(name, ones({1 << 23}));
  const FullyShardedDataParallel wrapper(model);
  train::SavedState saved(folder / "states");
  saved.add("model", model);
  saved.resume();
  const std::size_t before = memory_stats().live_bytes;
  reset_peak_memory();
  saved.save(1);
  saved.wait();
  EXPECT_LT(memory_stats().peak_bytes - before, 5 << 20);
}

TEST_P(LargeStates, AFailedWriteIsReportedOnEveryRankAndLeavesTheEarlierState) {
  TiedNet net;
  const FullyShardedDataParallel wrapper(net);
  train::SavedState saved(folder / "states");
  saved.add("model", net);
  saved.resume();
  saved.save(1);
  saved.wait();
  if (world.rank() == 0) {
    for (const fs::path& entry : fs::directory_iterator(folder / "states")) {
      if (entry.filename().string().starts_with(".lockstep")) fs::remove_all(entry);
    }
  }
  saved.save(2);
  EXPECT_ERROR(saved.wait(), "step 2 was not saved");
  if (world.rank() == 0) detail::verify_state(folder / "states/step-000000001");
}

INSTANTIATE_TEST_SUITE_P(Train, LargeStates, testing::Bool());

}  // namespace
}  // namespace lockstep::test
