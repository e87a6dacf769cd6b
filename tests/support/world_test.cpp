// A suite that no folder names. It shows that such a one runs, and on more than one rank.
#include <gtest/gtest.h>

#include <lockstep/comm/group.h>

namespace lockstep {
namespace {

TEST(Unlisted, RunsOnTwoRanks) {
  const Array ranks = Array::full({}, 1, Dtype::int64);
  Group::world().all_reduce(ranks);
  EXPECT_EQ(ranks.item<int>(), 2);
}

}  // namespace
}  // namespace lockstep
