#include <lockstep/lockstep.h>
#include <lockstep/train/logging/run_log.h>

#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

TEST(TrainTiming, WhatBlocksEvenTheStragglerIsCommunication) {
  const Group world = Group::world();
  const double others = world.size() - 1;
  // The last rank is slowest in two steps of three, and rank 0 in the third.
  const double usually = world.rank() == world.size() - 1 ? 1 : 4;
  const std::vector<double> blocked{usually, usually, world.rank() == 0 ? 1.0 : 4.0};
  const auto split = detail::split_time(world, std::vector<double>(3, 10), blocked);
  EXPECT_DOUBLE_EQ(split.communication, 1);
  EXPECT_NEAR(split.waiting, 3 * others / world.size(), 1e-12);
  EXPECT_NEAR(split.compute + split.waiting, 9, 1e-12);
  EXPECT_EQ(split.straggler, world.size() - 1);
}

struct OddlyNamed final : Function {
  std::string name() const override { return "say \"hi\"\n\xff"; }
  Tensors forward(const Tensors& inputs) override { return {inputs[0].clone()}; }
  Tensors backward(const Tensors& gradients) override { return gradients; }
};

TEST(TrainTiming, ANameStaysTextInTheTrace) {
  const Scratch scratch;
  train::Trace trace;
  EXPECT_ERROR(train::Trace(), "already recording");
  apply<OddlyNamed>({ones({1})});
  trace.save(scratch / "trace.json");
  EXPECT_ERROR(trace.save(scratch / "trace.json"), "saved already");
  if (Group::world().rank() > 0) return;
  const std::string text = read_file(scratch / "trace.json");
  EXPECT_NE(text.find("\"name\":\"say \\\"hi\\\"\\n\xef\xbf\xbd\""), std::string::npos) << text;
}

}  // namespace
}  // namespace lockstep::test
