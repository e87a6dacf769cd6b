// Replicas stay identical only if ranks with AVX2 and with AVX-512 compute the same bits.
#include <lockstep/lockstep.h>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

TEST(MixedVectors, GiveTheSameBitsAtEveryLength) {
  for (std::int64_t length = 1; length <= 70; ++length) {
    SCOPED_TRACE(length);
    const Tensor x = randn({9, length}, Generator(length)).requires_grad_();
    const Tensor w = randn({length, length}, Generator(1000 + length)).requires_grad_();
    optim::AdamW adam({w});
    optim::Sgd sgd({x}, {.momentum = 0.9, .weight_decay = 0.1});
    const Tensor y = softmax(layer_norm(gelu(linear(x, w)), {length}), 1);
    (y * x).sum().backward();
    const Tensor norm = nn::clip_grad_norm_({x, w}, 0.01);
    adam.step();
    sgd.step();
    for (const Tensor& result : {y, norm, x.grad(), w.grad(), x, w}) {
      EXPECT_TRUE(same_on_every_rank(result));
    }
  }
}

}  // namespace
}  // namespace lockstep::test
