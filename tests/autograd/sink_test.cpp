// When the engine hands a gradient to a sink, such as the Reducer's.
#include <memory>
#include <string>

#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/engine/tensor_impl.h>

#include "autograd/custom.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

/// Writes "name? " to a log when its gradient is about to be computed, and "name! " when it comes.
struct LoggingSink final : detail::GradientSink {
  LoggingSink(std::string label, std::string& events) : name(std::move(label)), log(events) {}
  void announce(detail::Pass& /*pass*/, bool /*nested*/) override {}
  Array destination() override {
    log += name + "? ";
    return {};
  }
  void receive(const Tensor& gradient) override {
    log += name + "! ";
    received = values(gradient);
  }
  void gradient_replaced() override {}
  void require_complete() const override {}
  void count_step() override {}

  std::string name;
  std::string& log;
  Values received;
};

class GradientSinks : public testing::Test {
 public:
  std::shared_ptr<LoggingSink> sink_of(const Tensor& tensor, const std::string& name) {
    auto sink = std::make_shared<LoggingSink>(name, log);
    detail::impl_of(tensor).sink = sink;
    return sink;
  }
  static Tensor matrix(const Values& four) {
    return tensor(four, {2, 2}, {.dtype = Dtype::float64, .requires_grad = true});
  }

  std::string log;
  const Tensor x = matrix({1, 2, 3, 4});
  const Tensor w = matrix({5, 6, 7, 8});
  const Tensor b = leaf({9, 10});
  const std::shared_ptr<LoggingSink> of_x = sink_of(x, "x");
  const std::shared_ptr<LoggingSink> of_w = sink_of(w, "w");
  const std::shared_ptr<LoggingSink> of_b = sink_of(b, "b");
};

TEST_F(GradientSinks, ALayersOwnGradientsLeaveBeforeThatOfItsInputIsComputed) {
  linear(x, w, b).sum().backward();
  EXPECT_EQ(log, "b! w? w! x? x! ");
  EXPECT_EQ(of_b->received, (Values{2, 2}));
  EXPECT_EQ(of_w->received, (Values{4, 6, 4, 6}));
  EXPECT_EQ(of_x->received, (Values{12, 14, 12, 14}));
}

TEST_F(GradientSinks, AWeightThatIsUsedTwiceComesOnceAndWhole) {
  (linear(w, w, b).sum() + linear(x, w, b).sum()).backward();
  EXPECT_EQ(of_w->received, (Values{12 + 12 + 4, 14 + 14 + 6, 12 + 12 + 4, 14 + 14 + 6}));
  EXPECT_EQ(of_b->received, (Values{4, 4}));
  EXPECT_EQ(log.find("w!"), log.rfind("w!"));
}

TEST_F(GradientSinks, AHookOnAWeightStillChangesWhatItsSinkGets) {
  w.register_hook([](const Tensor& gradient) { return gradient * 10; });
  linear(x, w, b).sum().backward();
  EXPECT_EQ(of_w->received, (Values{40, 60, 40, 60}));
}

TEST_F(GradientSinks, GradGivesItsResultsToTheCallerAlone) {
  EXPECT_EQ(values(grad({linear(x, w, b).sum()}, {w})[0]), (Values{4, 6, 4, 6}));
  EXPECT_EQ(log, "");
}

}  // namespace
}  // namespace lockstep::test
