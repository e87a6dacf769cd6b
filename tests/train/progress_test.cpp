#include <gtest/gtest.h>

#include <sstream>

#include <lockstep/train/logging/progress.h>

namespace lockstep::detail {
namespace {

constexpr RunLength length{.steps = 4000, .steps_per_epoch = 2000, .samples_per_epoch = 20'000};

TEST(Progress, PrintsPlainLinesNowAndThen) {
  std::ostringstream out;
  Progress progress(out, false, length);
  progress.update(1, 2.5, 1);
  progress.update(2, 2.4, 2);
  progress.update(2000, 0.5, 100);
  progress.update(4000, 0.25, 101);
  EXPECT_EQ(out.str(),
            "epoch 1/2  step 1/4000  loss 2.5000  10 samples/s  1:06:39 left\n"
            "epoch 1/2  step 2000/4000  loss 0.5000  200 samples/s  1:40 left\n"
            "epoch 2/2  step 4000/4000  loss 0.2500  396 samples/s  0:00 left\n");
}

TEST(Progress, RedrawsOneLineAndEndsIt) {
  std::ostringstream out;
  {
    Progress progress(out, true, length);
    progress.update(2000, 1, 1);
    progress.say("a result");
    progress.update(3000, 1, 3);
  }
  EXPECT_EQ(out.str(),
            "\r\x1b[Kepoch 1/2  step 2000/4000  loss 1.0000  20000 samples/s  0:01 left"
            "\r\x1b[Ka result\n"
            "\r\x1b[Kepoch 2/2  step 3000/4000  loss 1.0000  10000 samples/s  0:01 left\n");
}

}  // namespace
}  // namespace lockstep::detail
