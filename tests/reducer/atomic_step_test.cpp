#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/sharded/atomic_step.h>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

using detail::AtomicStep;
using detail::SliceUpdate;

/// One weight of several chunks, under momentum, whose update can stop halfway.
class Momentum {
 public:
  static constexpr std::int64_t length = 400'001;

  explicit Momentum(const Group& group)
      : group_(group), step_(AtomicStep::make(group, {weight}, {})) {}

  static Tensor grad(int step) { return remainder(arange(length), 7).to(Dtype::float32) + step; }

  /// This rank fails within the call of the update that has this number, if there is one.
  void step(int number, int failing_call = -1) {
    const auto apply = [&](const Tensor& values, const Tensor& grad, SliceUpdate::State& state) {
      Tensor& velocity = state["velocity"];
      if (!velocity.defined()) velocity = zeros(values.shape());
      velocity.mul_(0.5);
      if (failing_call-- == 0) {
        group_.abort("it dies");
        throw Error("it dies");
      }
      values.sub_(velocity.add_(grad));
    };
    step_->update(0, grad(number), {apply, state_, 1, number + 1, true});
    step_->commit(0);
  }

  /// As a mark sees it.
  Tensor whole_velocity(bool may_roll_forward) {
    Array values = state_.at("velocity");
    step_->allow_rolling_forward(may_roll_forward);
    EXPECT_TRUE(step_->show_wholes(std::array{AtomicStep::Slice{0, "velocity", values}}));
    return Tensor(values);
  }

  Tensor weight = zeros({length}).requires_grad_();

 private:
  Group group_;
  std::unique_ptr<AtomicStep> step_;
  SliceUpdate::State state_;
};

class ReducerAtomicStep : public OnEveryRank {
 public:
  void SetUp() override {
    if (size == 1) GTEST_SKIP();
  }

  static void expect_state_after(int steps, const Tensor& weight, const Tensor& velocity) {
    Tensor expected_weight = zeros({Momentum::length});
    Tensor expected_velocity = zeros({Momentum::length});
    for (int step = 0; step < steps; ++step) {
      expected_velocity = expected_velocity * 0.5 + Momentum::grad(step);
      expected_weight = expected_weight - expected_velocity;
    }
    EXPECT_TRUE(weight.to_vector<float>() == expected_weight.to_vector<float>());
    EXPECT_TRUE(velocity.to_vector<float>() == expected_velocity.to_vector<float>());
  }
};

TEST_F(ReducerAtomicStep, SurvivorsFinishTheStepOfARankThatDiesInIt) {
  for (const int victim : {0, last}) {
    for (const int call : {0, 2}) {
      const int threads = num_threads();
      set_num_threads(1);  // Each rank then has several chunks.
      Momentum trainee(world.duplicate());
      set_num_threads(threads);
      for (int step = 0; step < 2; ++step) {
        trainee.step(step);
        expect_state_after(step + 1, trainee.weight, trainee.whole_velocity(true));
      }
      world.barrier();
      if (rank == victim) {
        EXPECT_ERROR(trainee.step(2, call), "it dies");
      } else {
        trainee.step(2);
        expect_state_after(3, trainee.weight, trainee.whole_velocity(true));
      }
      world.barrier();
    }
  }
}

TEST_F(ReducerAtomicStep, RanksThatDifferKeepTheStepBefore) {
  Momentum trainee(world.duplicate());
  Tensor marked;
  for (int step = 0; step < 2; ++step) {
    trainee.step(step);
    marked = trainee.whole_velocity(false);
  }
  const std::uint64_t version = Array(marked).version();
  EXPECT_ERROR(trainee.step(2, rank == last ? 1 : -1), "it dies");
  world.barrier();
  EXPECT_EQ(Array(marked).version(), version);
  expect_state_after(2, trainee.weight, marked);
}

}  // namespace
}  // namespace lockstep::test
