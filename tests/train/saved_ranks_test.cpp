// Each rank has a scratch folder of its own, so only rank 0 can see what is saved.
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
