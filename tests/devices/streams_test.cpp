#include <lockstep/lockstep.h>

#include "support/devices.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

/// `value`, after enough work that a reader who does not wait finds something else.
Tensor slowly(double value, Device where) {
  Tensor sum = zeros({4096}, {.device = where});
  for (int term = 0; term < 64; ++term) sum = sum + value / 64;
  return sum;
}

bool all_are(const Tensor& tensor, float value) {
  return tensor.to_vector<float>() == std::vector<float>(tensor.numel(), value);
}

TEST(DeviceStreams, ACopyWaitsForItsSourceAndIsWaitedFor) {
  Tensor x = slowly(1, device(0));
  for (int hop = 1; hop <= 10; ++hop) x = x.to(device(hop % 2)) + slowly(1, device(hop % 2));
  EXPECT_EQ(x.device(), device(0));
  EXPECT_TRUE(all_are(x, 11));
}

TEST(DeviceStreams, ASourceMayChangeOrGoAsSoonAsItsCopyHasBegun) {
  SKIP_WITHOUT_TWO_DEVICES();
  for (const Device origin : {Device(), device(0)}) {
    const Tensor busy = slowly(1, device(1));
    Tensor source = slowly(2, origin);
    const Tensor copy = source.to(device(1));
    source.fill_(-1);
    source = {};
    const Tensor reuse = full({4096}, -2, {.device = origin});
    EXPECT_TRUE(all_are(copy + busy, 3));
  }
}

TEST(DeviceStreams, ACopyDoesNotLandInMemoryThatEarlierWorkStillReads) {
  const Tensor source = full({4096}, 7, {.device = device(0)});
  const Tensor earlier = slowly(3, device(1)) + full({4096}, 1, {.device = device(1)});
  const Tensor copy = source.to(device(1));
  synchronize(device(0));
  EXPECT_TRUE(all_are(earlier, 4));
  EXPECT_TRUE(all_are(copy, 7));
}

TEST(DeviceStreams, CopyInPlaceCrossesDevicesStridesAndDtypes) {
  const Tensor target = zeros({2, 3}, {Dtype::float64, device(1)});
  target.transpose(0, 1).copy_(arange(6, device(0)).reshape({2, 3}).transpose(0, 1));
  EXPECT_EQ(target.to_vector<int>(), (std::vector{0, 1, 2, 3, 4, 5}));
}

TEST(DeviceStreams, MixingDevicesIsAnErrorThatNamesBoth) {
  SKIP_WITHOUT_TWO_DEVICES();
  const Tensor a = ones({2, 2}, {.device = device(0)});
  for (const Device other : {device(1), Device()}) {
    const Tensor b = ones({2, 2}, {.device = other});
    const std::string first = "on " + to_string(device(0));
    const std::string second = "on " + to_string(other);
    EXPECT_ERROR(a + b, "add", first, second);
    EXPECT_ERROR(a.mul_(b), "mul_", first, second);
    EXPECT_ERROR(matmul(a, b), "matmul", first, second);
    EXPECT_ERROR(cat({a, b}), "cat", first, second);
    EXPECT_ERROR(linear(a, a, b.select(0, 0)), "linear", first, second);
    EXPECT_ERROR(cross_entropy(a, arange(2, other)), "cross_entropy", first, second);
  }
}

TEST(DeviceStreams, AKernelsFailureComesOutOfTheNextReadOnAnyDevice) {
  const Tensor table = ones({3, 2}, {.device = device(0)});
  const Tensor rows = embedding(arange(5, device(0)).slice(0, 4, 5), table);
  EXPECT_ERROR(rows.to(device(1)).sum().item<float>(), "embedding", "index 4", "size 3");
  EXPECT_EQ(table.sum().item<float>(), 6);
}

TEST(DeviceStreams, AGradientMustBeOnItsInputsDevice) {
  SKIP_WITHOUT_TWO_DEVICES();
  struct Strays : Function {
    std::string name() const override { return "Strays"; }
    Tensors forward(const Tensors& in) override { return {in[0].clone()}; }
    Tensors backward(const Tensors& grads) override { return {grads[0].to(device(1))}; }
  };
  const Tensor x = ones({}, {.device = device(0), .requires_grad = true});
  EXPECT_ERROR(apply<Strays>({x})[0].backward(), "Strays", to_string(device(0)),
               to_string(device(1)));
}

TEST(DeviceStreams, AModuleAndItsOptimizerFollowAMove) {
  const auto train = [](Device second_home) {
    manual_seed(3);
    nn::Linear layer(3, 2);
    optim::AdamW optimizer(layer.parameters(), {.lr = 0.1});
    for (const Device home : {Device(), second_home, second_home}) {
      layer.to(home);
      optimizer.zero_grad();
      const auto segment = [&](const Tensors& in) {
        return Tensors{dropout(layer.forward(in[0]), 0.5)};
      };
      checkpoint(segment, {ones({8, 3}, {.device = home})})[0].pow(2).sum().backward();
      optimizer.step();
    }
    EXPECT_EQ(layer.weight.grad().device(), second_home);
    return layer.weight.detach().to(Device());
  };
  EXPECT_LT(abs(train(device(1)) - train(Device())).max().item<float>(), 1e-5);
}

TEST(CpuDevices, HaveMemoryOfTheirOwnAndALimit) {
  synchronize("cpu:1");
  const std::size_t before = memory_stats("cpu:1").live_bytes;
  const Array held = Array::empty({1024}, Dtype::float32, "cpu:1");
  EXPECT_EQ(memory_stats("cpu:1").live_bytes, before + 4096);
  EXPECT_ERROR(Array::empty({1}, Dtype::float32, "cpu:256"), "cpu:256", "cpu:255");
}

}  // namespace
}  // namespace lockstep::test
