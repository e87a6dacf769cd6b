#include <chrono>
#include <thread>

#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/update_observer.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/sharded/atomic_step.h>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

using detail::AtomicStep;
using detail::SliceUpdate;

using detail::cpu::UpdateObserver;

/// Stops a kernel after it has written the block that holds an element, and before that is posted.
class Interrupter final : public UpdateObserver {
 public:
  explicit Interrupter(std::int64_t element) : element_(element) {}

  void before_update(std::int64_t begin, std::int64_t end) override {
    log_->before_update(begin, end);
  }
  void after_update(std::int64_t begin, std::int64_t end) override {
    if (begin <= element_ && element_ < end) throw Error("it dies");
    log_->after_update(begin, end);
  }

 private:
  UpdateObserver* log_ = current;
  std::int64_t element_;
  detail::Scoped<UpdateObserver*> observing_{current, this};
};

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
      std::this_thread::sleep_for(delay);
      if (failing_call-- == 0) {
        group_.abort("it dies");
        throw Error("it dies");
      }
      values.sub_(velocity.add_(grad));
    };
    step_->update(0, grad(number), {apply, state_, 1, number + 1, true, false});
    step_->commit(0);
  }

  /// The same by the fused kernel, which fails at that element of that call.
  void fused_step(int number, int failing_call = -1, std::int64_t element = 0) {
    const auto apply = [&](const Tensor& values, const Tensor& grad, SliceUpdate::State& state) {
      std::optional<Interrupter> interrupter;
      if (failing_call-- == 0) interrupter.emplace(element);
      detail::cpu::CpuKernels().sgd({1, 0.5, 0, false}, grad, detail::Output(state.at("velocity")),
                                    detail::Output(values));
    };
    step_->update(0, grad(number), {apply, state_, 1, number + 1, true, true});
    try {
      step_->commit(0);
    } catch (const Error&) {
      group_.abort("it dies");
      throw;
    }
  }

  /// As a mark sees it.
  Tensor whole_velocity(bool may_roll_forward) {
    Array values = state_.at("velocity");
    step_->allow_rolling_forward(may_roll_forward);
    EXPECT_TRUE(step_->show_wholes(std::array{AtomicStep::Slice{0, "velocity", values}}));
    return Tensor(values);
  }

  Tensor weight = zeros({length}).requires_grad_();
  std::chrono::milliseconds delay{0};  ///< The time that each update in step() waits.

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

TEST_F(ReducerAtomicStep, ASlowRankMissesNoPostOfRanksThatAreAhead) {
  const detail::OnExit restore([threads = num_threads()] { set_num_threads(threads); });
  set_num_threads(1);
  Momentum trainee(world.duplicate());
  if (rank == last) trainee.delay = std::chrono::milliseconds(30);
  for (int step = 0; step < 3; ++step) {
    trainee.step(step);
    expect_state_after(step + 1, trainee.weight, trainee.whole_velocity(true));
  }
  world.barrier();
  if (rank == 0) {
    EXPECT_ERROR(trainee.step(3, 3), "it dies");
  } else {
    trainee.step(3);
    expect_state_after(4, trainee.weight, trainee.whole_velocity(true));
  }
  world.barrier();
}

TEST_F(ReducerAtomicStep, SurvivorsFinishAFusedKernelThatStoppedInAnyBlock) {
  struct Death {
    int threads;
    int call;
    std::int64_t element;
  };
  const detail::OnExit restore([threads = num_threads()] { set_num_threads(threads); });
  for (const int victim : {0, last}) {
    for (const auto [threads, call, element] :
         {Death{1, 0, 0}, {1, 1, 700}, {1, 2, 32'767}, {2, 0, 300}, {2, 1, 33'100}}) {
      set_num_threads(threads);
      Momentum trainee(world.duplicate());
      trainee.step(0);
      trainee.whole_velocity(true);
      trainee.fused_step(1);
      expect_state_after(2, trainee.weight, trainee.whole_velocity(true));
      world.barrier();
      if (rank == victim) {
        EXPECT_ERROR(trainee.fused_step(2, call, element), "it dies");
      } else {
        trainee.fused_step(2);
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
