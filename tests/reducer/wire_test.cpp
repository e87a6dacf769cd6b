#include <cstdlib>

#include <lockstep/base/scoped.h>
#include <lockstep/reducer/core/layout_planner.h>

#include "reducer/on_machines.h"
#include "reducer/two_weights.h"

namespace lockstep::test {
namespace {

TEST_F(ReducerOnMachines, TheBucketSizeChangesNoBits) {
  if (home.kind() == Device::Kind::cuda) GTEST_SKIP() << "NCCL promises no order";
  std::vector<Array> first;
  for (const std::size_t bytes : {1, 4000, 0}) {
    model.zero_grad();
    Ddp ddp(model, machines, {.bucket_bytes = bytes});
    ddp.backward(loss_of(model.parameters(), 0), rank + 0.3);
    for (std::size_t i = 0; const Tensor& parameter : model.parameters()) {
      if (bytes == 1) first.push_back(Array(parameter.grad()).clone());
      EXPECT_TRUE(same(parameter.grad(), first[i++]));
    }
  }
}

TEST_F(ReducerOnMachines, SixteenBitsRoundGradientsAndNothingElse) {
  const Tensor buffer = model.register_buffer("buffer", zeros({}, {Dtype::float32, home}));
  for (const auto& [wire, rounding] :
       {std::pair(Wire::bfloat16, 0x1p-8), {Wire::float16, 0x1p-11}}) {
    model.zero_grad();
    model.deep.requires_grad_(false);
    Ddp ddp(model, machines, {.bucket_bytes = 1, .checksum_interval = 1, .wire = wire});
    model.deep.requires_grad_(true);  // So it is late at first.
    for (int step = 0; step < 2; ++step) {
      model.zero_grad();
      buffer.fill_(1 + (0x1p-20 * (step + 1)));
      ddp.backward(loss_of(model.parameters(), step),
                   1e6);  // Far past float16, before the division.
      for (const Tensor& parameter : {model.wide, model.deep, model.bias}) {
        EXPECT_TRUE(near(parameter.grad(), mean_gradient(parameter, step), 2 * rounding));
        EXPECT_EQ(static_cast<bool>(
                      near(parameter.grad(), mean_gradient(parameter, step), rounding / 16)),
                  size == 1);
        EXPECT_TRUE(same_on_every_rank(parameter.grad()));
      }
      EXPECT_TRUE(near(model.precise.grad(), mean_gradient(model.precise, step)));
      EXPECT_TRUE(near(buffer, 1 + (0x1p-20 * (step + 1))));
    }
  }
}

TEST_F(ReducerOnMachines, OnOneMachineNoWireChangesAnything) {
  for (const Wire wire : {Wire::bfloat16, Wire::float16, Wire::powersgd}) {
    model.zero_grad();
    const Ddp ddp(model, detail::duplicate_with(world, {.machine = 0}), {.wire = wire});
    take_step(0);
    EXPECT_TRUE(near(model.wide.grad(), mean_gradient(model.wide, 0), 1e-6));
  }
}

TEST_F(ReducerOnMachines, WhatAWireCannotDoIsRefused) {
  const auto hook = [](const GradientBucket&, const Group&) {};
  EXPECT_ERROR(Ddp(model, machines, {.bucket_hook = hook, .wire = Wire::float16}), "bucket_hook");
  EXPECT_ERROR(Ddp(model, machines, {.powersgd_rank = 0}), "powersgd_rank", "not 0");
  if (size > 1) {
    EXPECT_ERROR(Ddp(model, machines, {.wire = rank == last ? Wire::powersgd : Wire::float32}),
                 "wire float32", last_rank, "wire powersgd");
  }
  Ddp ddp(model, machines, {.wire = Wire::bfloat16});
  EXPECT_ERROR(ddp.backward_in_shards({.shards = 4}, [](int) { return ShardLoss(); }), "float32");
}

TEST_F(ReducerOnMachines, AMeasuredBucketSizeIsAgreedOnAndSaved) {
  if (size == 1 || home.kind() == Device::Kind::cuda) GTEST_SKIP() << "nothing is measured";
  nn::Module large;
  const Tensor weight =
      large.register_parameter("weight", zeros({1 << 20}, {Dtype::float32, home}));
  Ddp ddp(large, machines);
  weight.sum().backward();
  auto state = ddp.state_dict();
  EXPECT_TRUE(same_on_every_rank(Tensor(state.at("bucket_bytes"))));
  state["bucket_bytes"] = Array::full({}, 4 << 20, Dtype::int64);
  ddp.load_state_dict(state);
  EXPECT_EQ(ddp.state_dict().at("bucket_bytes").item<int>(), 4 << 20);
}

TEST_F(Reducer, BucketsGrowWithTheLinksLatencyAndSpeed) {
  const auto bucket_kib = [](double latency, double speed, std::size_t total_mib) {
    return detail::bucket_bytes_for({detail::Seconds(latency), speed}, total_mib << 20) >> 10;
  };
  EXPECT_EQ(bucket_kib(200e-6, 125e6, 1000), 256);
  EXPECT_EQ(bucket_kib(1e-3, 125e6, 1000), 1024);
  EXPECT_EQ(bucket_kib(10e-6, 8e9, 1000), 4096);
  EXPECT_EQ(bucket_kib(1, 8e9, 1000), 16384);
  EXPECT_EQ(bucket_kib(1, 8e9, 7), 1024);
}

TEST_F(Reducer, OverlapCanBeTurnedOff) {
  const auto sent_during_backward = [&](bool overlap) {
    model.zero_grad();
    const Ddp ddp(model, world, {.bucket_bytes = 1, .overlap = overlap});
    (b * (a * x)).backward();
    EXPECT_TRUE(near(a.grad(), 3 * mean_x));
    EXPECT_TRUE(near(b.grad(), 3 * mean_x));
    return ddp.last_step().sent_during_backward;
  };
  EXPECT_EQ(sent_during_backward(true), 1);
  EXPECT_EQ(sent_during_backward(false), 0);
  setenv("LOCKSTEP_OVERLAP", "0", 1);
  const detail::OnExit unset([] { unsetenv("LOCKSTEP_OVERLAP"); });
  EXPECT_EQ(sent_during_backward(true), 0);
}

}  // namespace
}  // namespace lockstep::test
