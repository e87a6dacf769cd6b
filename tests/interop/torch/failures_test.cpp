#include <stdexcept>

#include "fixture.h"

namespace lockstep::test {
namespace {

/// A loss whose backward throws after the layers of `after`, if `fails`.
torch::Tensor fragile_loss(Layers& net, const std::string& before, const std::string& after,
                           bool fails) {
  const torch::Tensor middle = net.through(before, waves({2, 3}, 0));
  middle.register_hook([fails](const torch::Tensor& /*gradient*/) {
    if (fails) throw std::runtime_error("out of luck");
  });
  return net.through(after, middle).sum();
}

TEST_F(LibTorch, ABackwardThatThrowsIsHeardOfAndLosesNothingEarlier) {
  for (const char* after : {"", "cd", "", "cd"}) {
    backward("abcd");
    const auto attempt = [&] { fragile_loss(ours, "ab", after, rank == last).backward(); };
    if (rank == last) {
      EXPECT_TRUE(throws<std::runtime_error>(attempt, {"out of luck"}));
    } else {
      EXPECT_TRUE(throws<GroupError>(attempt, {last_rank, "out of luck"}));
    }
    ASSERT_TRUE(same_gradients(ours, alone));
  }
}

TEST_F(LibTorch, AFailureUnderNoSyncIsHeardOfAtTheNextSynchronisation) {
  if (rank == last) {
    const auto local = ddp->no_sync();
    EXPECT_THROW(fragile_loss(ours, "a", "b", true).backward(), std::runtime_error);
  }
  EXPECT_TRUE(throws<GroupError>([&] { ours.loss("a", 0).backward(); }, {last_rank, "luck"}));
  backward("ab");
  EXPECT_TRUE(same_gradients(ours, alone));
}

TEST_F(LibTorch, WhatHasNoRightAnswerIsAnError) {
  const auto locally = [&](const std::function<void()>& action) {
    const auto local = ddp->no_sync();
    action();
  };
  EXPECT_ERROR(ddp->backward(ours.loss("a", 0), rank == last ? -1 : 1), "at least 0, not -1");
  EXPECT_ERROR(ddp->backward({}, rank == last ? 1 : 0), "the loss is undefined");
  EXPECT_ERROR(ours.loss("a", 0).backward({}, true, true), "create_graph");

  locally([&] { ddp->backward(ours.loss("a", 0), 2); });
  EXPECT_ERROR(ours.loss("a", 0).backward(), "some with none");

  locally([&] { ddp->backward(ours.loss("ab", 0), 2); });
  ours.layers[0]->zero_grad();
  EXPECT_ERROR(ddp->backward(ours.loss("a", 0), 2), "only some gradients were cleared");

  backward("a");
  locally([&] { ours.loss("a", 0).backward(); });
  ours.weight('a').grad().mul_(2);
  EXPECT_ERROR(ours.loss("a", 0).backward(), "'a.weight' was changed while only partly");
  EXPECT_TRUE(same_gradients(ours, alone));
}

TEST_F(LibTorch, AModuleThatHasMovedIsRefused) {
  ours.to(torch::kFloat);
  EXPECT_ERROR(ours.weight('b').sum().backward(), "'a.weight' has other memory");
}

TEST_F(LibTorch, WhatCannotBeWrappedIsAnErrorOnEveryRank) {
  const auto wrap = [&](const torch::Tensor& odd) {
    torch::nn::Module module;
    module.register_parameter("w", rank == last ? odd : torch::ones({2, 2, 2, 2}));
    const DistributedDataParallel own(module);
  };
  const auto said = [&](const char* words) { return rank == last ? words : last_rank; };
  EXPECT_ERROR(wrap(torch::ones({2}, torch::kMeta)), said("'w' is on meta"));
  EXPECT_ERROR(wrap(torch::ones({2}, torch::kComplexFloat)), said("unsupported"));
  EXPECT_ERROR(wrap(torch::ones({4}).slice(0, 0, 4, 2)), said("gaps"));
  EXPECT_ERROR(DistributedDataParallel{ours}, "'a.weight' is already wrapped");
  EXPECT_ERROR(DistributedDataParallel(alone, world, {.local = {torch::ones({1})}}),
               "not the module");
  if (size == 1) return;
  EXPECT_ERROR(wrap(torch::ones({3})), "differ", "'w' (float32 [3])");
  EXPECT_ERROR(wrap(torch::ones({2, 2, 2, 2}).contiguous(torch::MemoryFormat::ChannelsLast)),
               "in order [0, 2, 3, 1]");
}

TEST_F(LibTorch, ARankThatLeavesIsNamed) {
  if (rank == last) return;
  EXPECT_TRUE(throws<GroupError>([&] { ours.loss("ab", 0).backward(); }, {last_rank, "has left"}));
}

}  // namespace
}  // namespace lockstep::test
