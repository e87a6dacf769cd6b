#include <lockstep/lockstep.h>

#include "support/devices.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

std::vector<std::int64_t> lengths(const Tensors& parts, int dim) {
  std::vector<std::int64_t> result(parts.size());
  for (std::size_t part = 0; part < parts.size(); ++part) result[part] = parts[part].size(dim);
  return result;
}

TEST(DeviceScatter, CutsAsPyTorchDoesAndGatherUndoesIt) {
  const std::vector<Device> three{device(0), device(1), "cpu"};
  using Lengths = std::vector<std::int64_t>;
  for (const auto& [rows, expected] : std::vector<std::pair<int, Lengths>>{
           {6, {2, 2, 2}}, {7, {3, 3, 1}}, {4, {2, 2}}, {1, {1}}, {0, {0, 0, 0}}}) {
    const Tensor whole = arange(2L * rows).reshape({2, rows});
    const Tensors parts = scatter(whole, three, -1);
    EXPECT_EQ(lengths(parts, 1), expected);
    for (std::size_t part = 0; part < parts.size(); ++part)
      EXPECT_EQ(parts[part].device(), three[part]);
    const Tensor joined = gather(parts, device(1), 1);
    EXPECT_EQ(joined.device(), device(1));
    EXPECT_EQ(joined.to_vector<int>(), whole.to_vector<int>());
  }
}

TEST(DeviceScatter, EachIsTheOthersBackwardToAnyOrder) {
  const auto through_devices = [](const Tensors& in) -> Tensors {
    Tensors parts = scatter(in[0], {device(0), device(1)}, 1);
    parts[0] = sin(parts[0]);
    parts[1] = parts[1].pow(3);
    return {gather(parts, device(1), 1), gather({parts[0].sum(), parts[1].sum()}, "cpu")};
  };
  const Tensor x = randn({2, 3}, {Dtype::float64, device(0), true});
  EXPECT_NO_THROW(gradcheck(through_devices, {x}));
  EXPECT_NO_THROW(gradgradcheck(through_devices, {x}));

  const Tensors parts = scatter(x, {device(0), device(1)});
  EXPECT_EQ(parts[1].grad_fn()->name(), "Scatter");
  const Tensor slope = grad({parts[1].pow(2).sum()}, {x}, {.create_graph = true})[0];
  EXPECT_EQ(slope.grad_fn()->name(), "Gather");
  EXPECT_EQ(slope.select(0, 0).to_vector<double>(), std::vector<double>(3, 0));
}

TEST(DeviceScatter, RefusesWhatDoesNotFit) {
  EXPECT_ERROR(scatter(ones({2}), std::vector<Device>()), "scatter", "empty");
  EXPECT_ERROR(scatter(ones({2}), {device(0)}, 1), "scatter", "[2]", "dimension 1");
  EXPECT_ERROR(gather({ones({1, 2}), ones({1, 3})}, device(0)), "gather", "[1, 2]", "[1, 3]");
}

}  // namespace
}  // namespace lockstep::test
