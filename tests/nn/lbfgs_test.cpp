#include <lockstep/lockstep.h>

#include "ops/close.h"
#include "ops/fixture.h"
#include "ops/table.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

Tensor rosenbrock_backward(const Tensor& x) {
  const Tensor earlier = x.slice(0, 0, -1);
  Tensor loss = (100 * square(x.slice(0, 1, 4) - square(earlier)) + square(1 - earlier)).sum();
  loss.backward();
  return loss;
}

TEST(Lbfgs, TakesThePathOfPyTorchAndResumesOnIt) {
  for (const bool searches : {true, false}) {
    const optim::LBFGSOptions options{.lr = searches ? 1 : 0.1,
                                      .max_iter = 6,
                                      .max_eval = 20,
                                      .history_size = 3,
                                      .strong_wolfe = searches};
    const Tensor x = make_seed(zeros({4}, {Dtype::float64}), 0).requires_grad_();
    auto state = optim::LBFGS({x}, options).state_dict();
    for (const Tensor& expected :
         Tensor(pytorch_answers().at(searches ? "lbfgs.wolfe" : "lbfgs.fixed")).unbind()) {
      optim::LBFGS optimizer({x}, options);
      optimizer.load_state_dict(state);
      optimizer.step([&] { return rosenbrock_backward(x); });
      EXPECT_TRUE(are_close(x, expected, 1e-8));
      state = optimizer.state_dict();
    }
  }
}

TEST(Lbfgs, StepsBackFromALossThatIsNotANumber) {
  const Tensor x = full({1}, 30, {Dtype::float64}).requires_grad_();
  optim::LBFGS({x}, {.lr = 100, .max_iter = 50}).step([&] {
    Tensor loss = (x - log(x)).sum();
    loss.backward();
    return loss;
  });
  EXPECT_TRUE(holds(x, {1}, 1e-4));
}

TEST(Lbfgs, RefusesAStepThatCannotWork) {
  const Tensor x = ones({4}).requires_grad_();
  optim::LBFGS optimizer({x});
  EXPECT_ERROR(optimizer.step([&] { return x.sum(); }), "LBFGS", "must call backward");
  x.sum().backward();
  EXPECT_ERROR(static_cast<optim::Optimizer&>(optimizer).step(), "LBFGS", "closure");
}

}  // namespace
}  // namespace lockstep::test
