// The stand-in refuses what NCCL forbids. If it did not, the other tests would prove little.

#include <gtest/gtest.h>
#include <nccl.h>

#include <array>

namespace {

/// Two ranks, both driven by this thread.
class NcclStandIn : public testing::Test {
 public:
  void SetUp() override { ncclGetUniqueId(&id); }
  void TearDown() override {
    for (ncclComm_t comm : comms) {
      if (comm != nullptr) ncclCommAbort(comm);
    }
  }

  ncclResult_t join(int rank, int gpu) {
    cudaSetDevice(gpu);
    ncclConfig_t config{.blocking = 0};
    return ncclCommInitRankConfig(&comms.at(rank), 2, id, rank, &config);
  }
  void join_both(int first_gpu, int second_gpu) {
    ncclGroupStart();
    join(0, first_gpu);
    join(1, second_gpu);
    ncclGroupEnd();
  }
  ncclResult_t state_of(int rank) const {
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress) ncclCommGetAsyncError(comms.at(rank), &state);
    return state;
  }

  ncclUniqueId id{};
  std::array<ncclComm_t, 2> comms{};
};

TEST_F(NcclStandIn, RefusesTwoRanksOnOneGpu) {
  join_both(1, 1);
  EXPECT_EQ(state_of(0), ncclInvalidUsage);
}

TEST_F(NcclStandIn, RefusesUngroupedInitialisation) {
  EXPECT_EQ(join(0, 0), ncclInProgress);
  EXPECT_EQ(join(1, 1), ncclInvalidUsage);
}

TEST_F(NcclStandIn, RefusesEarlyCallsUngroupedCallsAndForeignMemory) {
  join_both(0, 1);
  void* memory = nullptr;
  cudaStream_t stream = nullptr;
  cudaMalloc(&memory, 4);
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  const auto sum_on = [&](int rank) {
    ncclAllReduce(memory, memory, 1, ncclFloat32, ncclSum, comms.at(rank), stream);
    return ncclGetLastError(nullptr);
  };
  EXPECT_STREQ(sum_on(1), "the last call is not over");
  ASSERT_EQ(state_of(0), ncclSuccess);
  ASSERT_EQ(state_of(1), ncclSuccess);
  EXPECT_STREQ(sum_on(1), "an ungrouped call");
  EXPECT_STREQ(sum_on(0), "a buffer is not on the communicator's GPU");
  cudaStreamDestroy(stream);
  cudaFree(memory);
}

}  // namespace
