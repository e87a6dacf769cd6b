// examples/interop/fit.c shows that the header is C, and trains with it. These are its refusals.
#include <array>
#include <string>
#include <thread>

#include <lockstep/interop/c_api.h>

#include "reducer/fixtures.h"

namespace lockstep::test {
namespace {

testing::AssertionResult fails(lockstep_status status, const std::string& words,
                               lockstep_status expected = LOCKSTEP_ERROR) {
  const std::string text = lockstep_last_error();
  if (status == expected && text.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << text;
}

class InteropC : public OnEveryRank {
 public:
  InteropC() {
    EXPECT_EQ(lockstep_group_world(&group), LOCKSTEP_OK);
    EXPECT_EQ(lockstep_reducer_create(group, &parameter, 1, 0, &reducer), LOCKSTEP_OK);
  }
  ~InteropC() override {
    lockstep_group_free(group);
    lockstep_reducer_free(reducer);
  }

  std::array<float, 2> weight{};
  std::array<float, 2> numbers{};
  const lockstep_parameter parameter{"w", {weight.data(), 2, LOCKSTEP_FLOAT32}};
  const lockstep_array view{numbers.data(), 2, LOCKSTEP_FLOAT32};
  lockstep_group* group = nullptr;
  lockstep_reducer* reducer = nullptr;
};

TEST_F(InteropC, NullIsAnError) {
  int number = 0;
  lockstep_reducer* made = reducer;
  EXPECT_TRUE(fails(lockstep_group_world(nullptr), "lockstep_group_world: 'group' is null"));
  EXPECT_TRUE(fails(lockstep_group_from_mpi_handle(0, nullptr), "'group' is null"));
  EXPECT_TRUE(fails(lockstep_group_rank(nullptr, &number), "'group' is null"));
  EXPECT_TRUE(fails(lockstep_group_rank(group, nullptr), "'rank' is null"));
  EXPECT_TRUE(fails(lockstep_group_size(group, nullptr), "'size' is null"));
  EXPECT_TRUE(fails(lockstep_group_all_reduce(nullptr, view, LOCKSTEP_SUM), "'group' is null"));
  EXPECT_TRUE(fails(lockstep_group_broadcast(nullptr, view, 0), "'group' is null"));
  EXPECT_TRUE(fails(lockstep_reducer_create(group, &parameter, 1, 0, nullptr), "'reducer'"));
  EXPECT_TRUE(fails(lockstep_reducer_create(nullptr, &parameter, 1, 0, &made), "'group'"));
  EXPECT_EQ(made, nullptr);
  EXPECT_TRUE(fails(lockstep_reducer_create(group, nullptr, 1, 0, &made), "'parameters'"));
  EXPECT_TRUE(fails(lockstep_reducer_begin(nullptr, 1), "'reducer' is null"));
  EXPECT_TRUE(fails(lockstep_reducer_add(nullptr, "w", view), "'reducer' is null"));
  EXPECT_TRUE(fails(lockstep_reducer_fail(nullptr, "why"), "'reducer' is null"));
  EXPECT_TRUE(fails(lockstep_reducer_mean(nullptr, "w", view, nullptr), "'reducer' is null"));
  EXPECT_TRUE(fails(lockstep_reducer_mean(reducer, nullptr, view, nullptr), "'name' is null"));
  lockstep_group_free(nullptr);
  lockstep_reducer_free(nullptr);
  std::thread([] { EXPECT_STREQ(lockstep_last_error(), ""); }).join();
}

TEST_F(InteropC, BadArgumentsLeaveTheGroupUsable) {
  const auto sum = [&](lockstep_array array) {
    return lockstep_group_all_reduce(group, array, LOCKSTEP_SUM);
  };
  EXPECT_TRUE(fails(sum({numbers.data(), 2, 0}), "0 is not a dtype"));
  EXPECT_TRUE(fails(sum({numbers.data(), 2, 8}), "8 is not a dtype"));
  EXPECT_TRUE(fails(sum({numbers.data(), -2, LOCKSTEP_FLOAT32}), "[-2]"));
  EXPECT_TRUE(fails(sum({nullptr, 2, LOCKSTEP_FLOAT32}), "null pointer"));
  EXPECT_TRUE(fails(lockstep_group_all_reduce(group, view, 5), "5 is not a reduction"));
  EXPECT_TRUE(fails(lockstep_group_broadcast(group, view, size), "root"));

  for (const auto& [code, dtype] : {std::pair{LOCKSTEP_UINT8, Dtype::uint8},
                                    {LOCKSTEP_FLOAT16, Dtype::float16},
                                    {LOCKSTEP_BFLOAT16, Dtype::bfloat16}}) {
    const Array ones = Array::full({}, 1, dtype);
    EXPECT_EQ(sum({ones.data(), 1, code}), LOCKSTEP_OK);
    EXPECT_EQ(ones.item<double>(), size);
  }
}

TEST_F(InteropC, ABadListOnOneRankIsAnErrorOnAll) {
  const std::array twice{parameter, parameter};
  lockstep_reducer* made = nullptr;
  EXPECT_TRUE(fails(lockstep_reducer_create(group, twice.data(), rank == last ? 2 : 1, 0, &made),
                    last_rank + " has a bad parameter: two are called 'w'"));
}

TEST_F(InteropC, AnIgnoredErrorStillFailsTheStep) {
  ASSERT_EQ(lockstep_reducer_begin(reducer, 1), LOCKSTEP_OK);
  lockstep_reducer_add(reducer, rank == last ? "v" : "w", view);
  EXPECT_TRUE(
      fails(lockstep_reducer_finish(reducer), "no parameter is called 'v'", LOCKSTEP_GROUP_ERROR));
  EXPECT_TRUE(fails(lockstep_reducer_mean(reducer, "w", view, nullptr), "finish that succeeded"));

  numbers = {static_cast<float>(2 * rank), 1};
  int used = 0;
  ASSERT_EQ(lockstep_reducer_begin(reducer, 1), LOCKSTEP_OK);
  ASSERT_EQ(lockstep_reducer_add(reducer, "w", view), LOCKSTEP_OK);
  ASSERT_EQ(lockstep_reducer_finish(reducer), LOCKSTEP_OK);
  EXPECT_TRUE(fails(lockstep_reducer_mean(reducer, "w", {&used, 1, LOCKSTEP_INT32}, nullptr),
                    "'w' is float32 [2], but the array is int32 [1]"));
  ASSERT_EQ(lockstep_reducer_mean(reducer, "w", view, &used), LOCKSTEP_OK);
  EXPECT_EQ(used, 1);
  EXPECT_FLOAT_EQ(numbers[0], static_cast<float>(last));
  EXPECT_FLOAT_EQ(numbers[1], 1);
}

}  // namespace
}  // namespace lockstep::test
