// A module of two scalar weights, whose gradients can be worked out by hand.
#pragma once

#include <limits>

#include "reducer/fixtures.h"

namespace lockstep::test {

using Ddp = DistributedDataParallel;
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Weights : nn::Module {
  Tensor a = register_parameter("a", full({}, 3, float64));
  Tensor b = register_parameter("b", full({}, 3, float64));
};

/// Both weights are 3, and x is 1, 3, 5 and so on, so its mean over ranks is their number.
class Reducer : public OnEveryRank {
 public:
  static double x_on(int rank) { return 2 * rank + 1; }

  Weights model;
  const Tensor a = model.a;
  const Tensor b = model.b;
  const Tensor x = full({}, x_on(rank), float64).requires_grad_();
  const double mean_x = size;
  const DdpOptions one_each{.bucket_bytes = 1};
};

}  // namespace lockstep::test
