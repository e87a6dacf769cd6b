// The check that stands between a library's kernel and its first use, with versions made up here.
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/self_check.h>
#include <lockstep/lockstep.h>

#include "ops/close.h"

namespace lockstep::test {
namespace {

class SelfCheck : public testing::Test {
 protected:
  /// Offers a linear whose result is `factor` times the right one, over a fallback that is counted.
  void offer(double factor) {
    kernels_.linear.offer([this](const auto&... /*arguments*/) {
      ++fallback_calls_;
      return std::nullopt;
    });
    detail::offer_checked(kernels_.linear, "Some linear",
                          [=, this](const char* op, const auto&... arrays) {
                            ++calls_;
                            if (factor == 0) throw Error("no driver");
                            const Array right = detail::composite::linear(op, arrays...);
                            return detail::map_scalar(op, detail::functor::Mul{}, right, factor);
                          });
  }

  /// It should be 2 x^2 + x.
  double linear_of(double x, Dtype dtype = Dtype::float32) {
    const Array square = Array::full({2, 2}, x, dtype);
    return kernels_.linear("linear", square, square, square.select(0, 0)).to_vector<double>()[0];
  }

  int calls_ = 0;
  int fallback_calls_ = 0;

 private:
  detail::OpKernels kernels_;
};

TEST_F(SelfCheck, ARightVersionIsComparedOnceForEachKindOfCall) {
  offer(1.001);
  for (int call = 0; call < 3; ++call) EXPECT_NEAR(linear_of(2), 10.01, 1e-5);
  EXPECT_EQ(fallback_calls_, 1);
  EXPECT_EQ(linear_of(2, Dtype::bfloat16), 10);
  EXPECT_EQ(fallback_calls_, 2);
}

TEST_F(SelfCheck, AWrongVersionGivesOneWarningAndNoResult) {
  offer(1.05);
  testing::internal::CaptureStderr();
  for (int call = 0; call < 3; ++call) EXPECT_EQ(linear_of(2), 10);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "lockstep: warning: Some linear is not used, and a slower kernel takes its place: a "
            "float32 result of shape [2, 2] has a relative error of 0.05\n");
  EXPECT_EQ(calls_, 1);
}

TEST_F(SelfCheck, SoDoesOneThatThrowsOrGivesNan) {
  for (const double factor : {0.0, static_cast<double>(NAN)}) {
    offer(factor);
    testing::internal::CaptureStderr();
    for (int call = 0; call < 3; ++call) EXPECT_EQ(linear_of(2), 10);
    EXPECT_EQ(std::ranges::count(testing::internal::GetCapturedStderr(), '\n'), 1);
  }
  EXPECT_EQ(calls_, 2);
}

TEST_F(SelfCheck, ZerosProveNothing) {
  offer(2);
  EXPECT_EQ(linear_of(0), 0);
  EXPECT_EQ(linear_of(2), 10);
}

}  // namespace
}  // namespace lockstep::test
