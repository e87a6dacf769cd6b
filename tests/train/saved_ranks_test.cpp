// Each rank has a scratch folder of its own, so only rank 0 can see what is saved.
#include <lockstep/comm/core/options.h>
#include <lockstep/lockstep.h>

#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

/// A part whose very names differ between the ranks.
struct Notebook {
  StateDict state_dict() const { return pages; }
  void load_state_dict(const StateDict& saved) { pages = saved; }
  StateDict pages;
};

TEST(Train, WhatDiffersByRankComesBackToEachRank) {
  const test::Scratch scratch;
  const int rank = Group::world().rank();
  const std::string own_page = "page/" + std::to_string(rank);
  Notebook notebook{{{own_page, Array::full({rank}, 5)}, {"shared", Array::full({}, 6)}}};
  nn::Module model;
  const Tensor local = model.register_buffer("local", full({2}, rank));

  const auto job = [&](const auto& body) {
    SavedState saved(scratch.path());
    saved.add("notebook", notebook);
    saved.add("model", model);
    body(saved, saved.resume());
    saved.wait();
    return rand({4}).to_vector<float>();
  };
  const auto draws = job([](SavedState& saved, auto /*step*/) { saved.save(3); });
  notebook.pages.clear();
  Array(local).fill_(-1);
  EXPECT_EQ(job([](SavedState& /*saved*/, auto step) { EXPECT_EQ(step, 3); }), draws);
  EXPECT_EQ(local.to_vector<int>(), std::vector(2, rank));
  EXPECT_EQ(notebook.pages.size(), 2);
  EXPECT_EQ(notebook.pages.at(own_page).to_vector<int>(), std::vector(rank, 5));
  EXPECT_EQ(notebook.pages.at("shared").item<int>(), 6);
}

TEST(Train, OnMoreRanksGeneratorsStaySharedOrApart) {
  const test::Scratch scratch;
  const Group world = Group::world();
  const auto job = [&](const Group& group) {
    const std::vector generators{Generator(1), Generator(1 + world.rank()),
                                 Generator(1, world.rank())};
    SavedState saved(scratch.path(), {}, group);
    for (int index = 0; index < 3; ++index) saved.add(std::to_string(index), generators[index]);
    if (!saved.resume()) {
      for (const Generator& generator : generators) generator.manual_seed(50);
      saved.save(1);
    }
    return generators;
  };
  job(world.split(world.rank()));
  const std::vector<Generator> resumed = job(world);
  const auto next = [](const Generator& from) { return rand({4}, from).to_vector<float>(); };
  EXPECT_EQ(next(resumed[0]), next(Generator(50)));
  EXPECT_EQ(next(resumed[1]), next(Generator(50 + world.rank())));
  EXPECT_EQ(next(resumed[2]), next(Generator(50, world.rank())));
  EXPECT_EQ(default_generator().state_dict().at("stream").item<int>(), world.rank());
}

/// Three matrices of one shape, large enough to be sharded and compressed.
struct Matrices : nn::Module {
  explicit Matrices(const std::vector<std::string>& order) {
    for (const std::string& name : order) {
      const Dtype dtype = name == "narrow" ? Dtype::bfloat16 : Dtype::float32;
      weights[name] = register_parameter(name, ones({64, 64}, {dtype}));
    }
  }
  std::map<std::string, Tensor> weights;
};

void expect_state_to_follow_its_layers(const Group& group, Wire wire) {
  const test::Scratch scratch;
  const auto train_to = [&](int last, const std::vector<std::string>& order, const char* folder) {
    Matrices model(order);
    DistributedDataParallel ddp(model, group, {.bucket_bytes = 1 << 20, .wire = wire});
    optim::Sharded<optim::AdamW> optimizer(ddp, model.parameters());
    SavedState saved(scratch / folder);
    saved.add("model", model);
    saved.add("optimizer", optimizer);
    saved.add("reducer", ddp);
    for (auto step = saved.resume().value_or(0); step < last; ++step) {
      optimizer.zero_grad();
      const auto& weights = model.weights;
      const Tensor sum = weights.at("query") - 4 * weights.at("key") + 2 * weights.at("narrow");
      (sum * rand({64, 64}, Generator(step, group.rank()))).sum().backward();
      optimizer.step();
    }
    saved.save(last);
    saved.wait();
    std::map<std::string, std::vector<float>> values;
    for (const auto& [name, weight] : model.weights) values[name] = weight.to_vector<float>();
    return values;
  };
  const auto unbroken = train_to(6, {"query", "key", "narrow"}, "unbroken");
  EXPECT_LT(unbroken.at("narrow")[0], 1);
  train_to(3, {"query", "key", "narrow"}, "moved");
  EXPECT_TRUE(train_to(6, {"narrow", "query", "key"}, "moved") == unbroken);
}

TEST(Train, ShardedStateAndBucketsFollowLayersThatChangePlaces) {
  expect_state_to_follow_its_layers(Group::world(), Wire::float32);
}

TEST(Train, PowerSgdStateFollowsLayersThatChangePlaces) {
  const Group world = Group::world();
  if (world.size() == 1) GTEST_SKIP() << "one rank has no wire";
  expect_state_to_follow_its_layers(detail::duplicate_with(world, {.machine = world.rank()}),
                                    Wire::powersgd);
}

TEST(Train, OneRanksRequestToStopReachesAll) {
  const test::Scratch scratch;
  SavedState saved(scratch.path());
  EXPECT_FALSE(saved.should_stop());
  if (Group::world().rank() == Group::world().size() - 1) request_stop();
  EXPECT_TRUE(saved.should_stop());
}

TEST(Train, AFailedSaveReachesEveryRank) {
  const test::Scratch scratch;
  SavedState saved(scratch / "states");
  saved.resume();
  std::filesystem::remove_all(scratch / "states");
  saved.save(1);
  const auto train_on = [&] {
    while (!saved.should_stop()) continue;
  };
  EXPECT_ERROR(train_on(), "step 1 was not saved");
}

}  // namespace
}  // namespace lockstep::train
