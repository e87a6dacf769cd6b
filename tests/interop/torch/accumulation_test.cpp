#include "fixture.h"

namespace lockstep::test {
namespace {

TEST_F(LibTorch, PassesUnderNoSyncJoinTheNextSynchronisation) {
  for (int step = 0; step < 6; ++step) {
    if (step % 3 != 2) zero_grad(step < 3);
    for (const char* path : {"ab", "bc", "cd"}) {
      const auto local = ddp->no_sync(path[0] != 'c');
      backward(path, step);
    }
    ASSERT_TRUE(same_gradients(ours, alone)) << "step " << step;
  }
}

TEST_F(LibTorch, NoSyncShowsThisRanksSum) {
  backward("ab");
  if (rank != last) return;  // So it cannot have communicated.
  const auto local = ddp->no_sync();
  for (Layers* net : {&ours, &alone}) net->loss("bc", rank).backward();
  EXPECT_TRUE(same_gradients(ours, alone));
}

TEST_F(LibTorch, ZeroGradDropsLocalSumsAndTheirCounts) {
  for (const bool set_to_none : {true, false, false}) {
    {
      const auto local = ddp->no_sync();
      ddp->backward(ours.loss("ab", rank), 100 * (rank + 1));
      alone.loss("ab", rank).backward();
    }
    zero_grad(set_to_none);
    backward("bc");
    ASSERT_TRUE(same_gradients(ours, alone));
  }
}

TEST_F(LibTorch, CountsGiveTheMeanOverAllSamples) {
  for (int step = 0; step < 5; ++step) {
    if (step % 2 == 0) zero_grad();
    const auto rows = [&](int own, int part) { return (step + 2 * own + part * part) % 4; };
    const auto path = [&](int own, int part) { return (own + part) % 2 == 0 ? "ab" : "cb"; };
    torch::Tensor sum = torch::zeros({}, torch::kDouble);
    int total = 0;
    for (int part = 0; part < 3; ++part) {
      const auto local = ddp->no_sync(part < 2);
      ddp->backward(ours.loss(path(rank, part), rank, rows(rank, part)), rows(rank, part));
      for (int own = 0; own < size; ++own) {
        if (rows(own, part) == 0) continue;
        sum = sum + rows(own, part) * alone.loss(path(own, part), own, rows(own, part));
        total += rows(own, part);
      }
    }
    (sum / total).backward();
    ASSERT_TRUE(same_gradients(ours, alone)) << "step " << step;
  }
  ddp->backward({}, 0);
  EXPECT_TRUE(same_gradients(ours, alone));
}

TEST_F(LibTorch, AGradientThatIsKeptOutlivesItsBucket) {
  for (int step = 0; step < 2; ++step) {
    zero_grad();
    backward("ab");
  }
  const torch::Tensor kept = ours.weight('a').grad()[1];
  const torch::Tensor expected = alone.weight('a').grad()[1];
  zero_grad();
  backward("ab", 5);
  ddp.reset();
  EXPECT_TRUE(near(kept, expected));
  EXPECT_TRUE(same_gradients(ours, alone));

  for (Layers* net : {&ours, &alone}) net->loss("ab", rank).backward();  // Local again.
  EXPECT_TRUE(same_gradients(ours, alone));
}

TEST_F(LibTorch, EarlierAndEditedLocalGradientsAreAveraged) {
  ddp.reset();
  backward("ab");
  ddp.emplace(ours);
  {
    const auto local = ddp->no_sync();
    backward("bc");
  }
  for (Layers* net : {&ours, &alone}) net->weight('b').grad().mul_(3);
  backward("cd");
  EXPECT_TRUE(same_gradients(ours, alone));
}

TEST_F(LibTorch, SixteenBitGradientsAreSummedInFloat32) {
  torch::nn::Module module;
  const torch::Tensor w = module.register_parameter("w", torch::zeros({2}, torch::kHalf));
  DistributedDataParallel wrapper(module);
  for (const double gradient : {0x1p-24, 60000.0}) {
    module.zero_grad();
    for (int pass = 0; pass < 4; ++pass) {
      const auto local = wrapper.no_sync(pass < 3);
      wrapper.backward((w * torch::full_like(w, gradient)).sum(), 1);
    }
    EXPECT_EQ(w.grad().scalar_type(), torch::kHalf);
    EXPECT_EQ(w.grad()[1].item<double>(), gradient);
  }
}

}  // namespace
}  // namespace lockstep::test
