// The main() of the tests that run on every rank of an mpirun job.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include <lockstep/comm/group.h>

namespace {

class RankListener : public testing::EmptyTestEventListener {
 public:
  explicit RankListener(int rank) : rank_(rank) {}

  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (rank_ == 0 || !result.failed()) return;
    fmt::print(stderr, "rank {}: {}:{}: Failure\n{}\n", rank_,
               result.file_name() != nullptr ? result.file_name() : "unknown file",
               result.line_number(), result.message());
  }

  /// After a failure the ranks may be out of step. Leaving makes the others throw rather than wait.
  void OnTestEnd(const testing::TestInfo& test) override {
    if (!test.result()->Failed()) return;
    fmt::print(stderr, "rank {}: {}.{} failed\n", rank_, test.test_suite_name(), test.name());
    std::exit(EXIT_FAILURE);
  }

 private:
  int rank_;
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const int rank = lockstep::Group::world().rank();
  testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  testing::TestEventListeners& listeners = tests.listeners();
  if (rank > 0) delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new RankListener(rank));  // GoogleTest owns it.

  const int status = RUN_ALL_TESTS();
  if (tests.test_to_run_count() > 0) return status;
  fmt::print(stderr, "rank {}: the filter selects no test\n", rank);
  return EXIT_FAILURE;
}
