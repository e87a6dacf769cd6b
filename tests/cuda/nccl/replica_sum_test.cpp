// Sums between the GPUs of one process, of which there are four.

#include <cuda_host.h>
#include <nccl_host.h>

#include <lockstep/comm/nccl/replica_sum.h>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

/// Checks a sum whose terms are still queued, and are overwritten at once. Returns NCCL's calls.
std::int64_t calls_to_sum(const std::vector<int>& gpus, int home, Dtype dtype = Dtype::float32) {
  std::vector<Array> terms;
  terms.reserve(gpus.size());
  for (const int gpu : gpus) {
    terms.push_back(queued_on(device(gpu), samples(gpu, {7, 3}, dtype)).transpose(0, 1));
  }
  const std::int64_t calls = nccl_host::controls().calls;
  const Array sum = detail::sum_across_devices(terms, device(home));
  for (const Array& term : terms) term.fill_(-99);

  EXPECT_EQ(sum.device(), device(home));
  EXPECT_TRUE(same(sum.transpose(0, 1), tabulate({7, 3}, dtype, [&](std::int64_t i) {
                     double total = 0;
                     for (const int gpu : gpus) total += sample(gpu, i);
                     return total;
                   })));
  return nccl_host::controls().calls - calls;
}

TEST(NcclReplicaSum, IsOneGroupedCallOnEveryGpuThatHasTakenPart) {
  EXPECT_EQ(calls_to_sum({1, 2}, 0), 3);
  EXPECT_EQ(calls_to_sum({2, 0}, 1, Dtype::float64), 3);
  EXPECT_EQ(calls_to_sum({1, 2, 3}, 0), 4);
  EXPECT_EQ(calls_to_sum({3, 1}, 2), 4);
}

TEST(NcclReplicaSum, CopiesWhatIsNotForNccl) {
  EXPECT_EQ(calls_to_sum({1}, 0), 0);
  EXPECT_EQ(calls_to_sum({1, 1}, 0), 0);
  EXPECT_EQ(calls_to_sum({1, 2}, 0, Dtype::bfloat16), 0);
}

TEST(NcclReplicaSum, DoesNotWaitForTheGpusNorLetThemReuseItsTerms) {
  calls_to_sum({1, 2}, 0);
  const std::int64_t before = cuda_host::host_synchronizations();
  std::vector<Array> sums;
  for (int step = 0; step < 5; ++step) {
    const std::array terms{Array::full({9}, step, Dtype::float32, device(1)),
                           Array::full({9}, 10, Dtype::float32, device(2))};
    sums.push_back(detail::sum_across_devices(terms, device(0)));
  }
  EXPECT_EQ(cuda_host::host_synchronizations(), before);
  for (int step = 0; step < 5; ++step) EXPECT_TRUE(same(sums[step], Array::full({9}, step + 10)));
}

TEST(NcclReplicaSum, KeepsOffNcclWhileAGroupHasACommunicator) {
  {
    const Group group = Group::world().duplicate();
    const Array array = Array::full({9}, 1, Dtype::float32, device(group.rank()));
    const std::array terms{Array::full({9}, 2, Dtype::float32, device(2)),
                           Array::full({9}, 3, Dtype::float32, device(3))};
    const Array in_flight = detail::sum_across_devices(terms, array.device());
    group.all_reduce(array);
    EXPECT_TRUE(same(array, Array::full({9}, group.size())));
    EXPECT_TRUE(same(in_flight, Array::full({9}, 5)));
    EXPECT_EQ(calls_to_sum({2, 3}, group.rank()), 0);
  }
  EXPECT_GT(calls_to_sum({1, 2}, 0), 0);
}

}  // namespace
}  // namespace lockstep::test
