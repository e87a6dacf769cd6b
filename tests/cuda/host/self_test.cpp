// A stand-in is worth only the mistakes that it catches, so each test makes one.

#include <cub/block/block_reduce.cuh>
#include <cublas_v2.h>
#include <cuda_host.h>
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

namespace {

using Floats = std::vector<float>;

constexpr int block_size = 64;

__global__ void fill(float* out, float value) { out[threadIdx.x] = value; }

__global__ void rotate(float* out, float first, bool with_barrier) {
  __shared__ float values[block_size];
  values[threadIdx.x] = first + static_cast<float>(threadIdx.x);
  if (with_barrier) __syncthreads();
  out[threadIdx.x] = values[(threadIdx.x + 1) % block_size];
}

__global__ void sum_twice(float* out, bool with_barrier) {
  using Reduce = cub::BlockReduce<float, block_size>;
  __shared__ Reduce::TempStorage storage;
  const float first = Reduce(storage).Reduce(1, std::plus());
  if (with_barrier) __syncthreads();
  Reduce(storage).Reduce(2, std::plus());
  out[threadIdx.x] = first;
}

__global__ void leave_early() {
  if (threadIdx.x > 0) __syncthreads();
}

class CudaHost : public testing::Test {
 protected:
  CudaHost() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    cudaSetDevice(0);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&other_stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cublasCreate(&blas);
    cublasSetStream(blas, stream);
    cudaMalloc(reinterpret_cast<void**>(&data), block_size * sizeof(float));
  }
  ~CudaHost() override {
    cudaFree(data);
    cublasDestroy(blas);
    cudaEventDestroy(event);
    cudaStreamDestroy(other_stream);
    cudaStreamDestroy(stream);
  }

  template <class Kernel, class... Arguments>
  cudaError_t launch(Kernel kernel, Arguments... arguments) {
    const cudaLaunchConfig_t config{1, threads, 0, stream};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  Floats read(cudaStream_t reader, std::size_t count = block_size) {
    Floats values(count);
    EXPECT_EQ(
        cudaMemcpyAsync(values.data(), data, count * sizeof(float), cudaMemcpyDefault, reader),
        cudaSuccess);
    return values;
  }

  /// A 2x3 matrix at data + 4, times a 3x2 one at data + 10, to the start of data.
  cublasStatus_t multiply(cublasOperation_t on_a, int lda, int batches = 1, int stride_c = 0) {
    const Floats values = {0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 1, 0, 0, 0, 1, 1};
    cudaMemcpyAsync(data + 4, &values[4], 12 * sizeof(float), cudaMemcpyHostToDevice, stream);
    const float one = 1;
    const float zero = 0;
    return cublasGemmStridedBatchedEx(blas, on_a, CUBLAS_OP_N, 2, 2, 3, &one, data + 4, CUDA_R_32F,
                                      lda, 0, data + 10, CUDA_R_32F, 3, 0, &zero, data, CUDA_R_32F,
                                      2, stride_c, batches, CUBLAS_COMPUTE_32F,
                                      CUBLAS_GEMM_DEFAULT);
  }

  unsigned threads = block_size;
  cudaStream_t stream;
  cudaStream_t other_stream;
  cudaEvent_t event;
  cublasHandle_t blas;
  float* data;
};

TEST_F(CudaHost, AMissingWaitReadsPoison) {
  launch(fill, data, 1);
  cudaEventRecord(event, stream);
  EXPECT_TRUE(std::isnan(read(other_stream)[0]));
  cudaStreamWaitEvent(other_stream, event);
  EXPECT_EQ(read(other_stream)[0], 1);
}

TEST_F(CudaHost, AWaitKeepsWhatTheEventHadCaptured) {
  launch(fill, data, 1);
  cudaEventRecord(event, stream);
  cudaStreamWaitEvent(other_stream, event);
  launch(fill, data, 2);
  cudaEventRecord(event, stream);
  EXPECT_EQ(read(other_stream)[0], 1);
}

TEST_F(CudaHost, PollingGetsThereWithNoSynchronization) {
  const auto before = cuda_host::host_synchronizations();
  launch(fill, data, 1);
  cudaEventRecord(event, stream);
  EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
  while (cudaEventQuery(event) == cudaErrorNotReady) continue;
  EXPECT_EQ(cuda_host::host_synchronizations(), before);
  EXPECT_EQ(read(other_stream)[0], 1);
  EXPECT_EQ(cuda_host::host_synchronizations(), before + 1);
}

TEST_F(CudaHost, PinnedMemoryIsReadLateAndPageableAtOnce) {
  float pageable = 1;
  float* pinned = nullptr;
  cudaHostAlloc(reinterpret_cast<void**>(&pinned), sizeof(float), cudaHostAllocDefault);
  *pinned = 1;
  cudaMemcpyAsync(data, &pageable, sizeof(float), cudaMemcpyHostToDevice, stream);
  cudaMemcpyAsync(data + 1, pinned, sizeof(float), cudaMemcpyHostToDevice, stream);
  *pinned = pageable = 2;
  EXPECT_EQ(read(stream, 2), (Floats{1, 2}));
  cudaFreeHost(pinned);
}

TEST_F(CudaHost, OperationsThatNeedEachOtherMeet) {
  std::atomic<int> arrived = 0;
  const auto meet = [&arrived, is_here = false]() mutable {
    if (!std::exchange(is_here, true)) ++arrived;
    return arrived >= 2;
  };
  cuda_host::enqueue_polled(stream, meet);
  cuda_host::enqueue_polled(other_stream, meet);
  cudaStreamSynchronize(stream);
  EXPECT_EQ(arrived, 2);

  cuda_host::enqueue_polled(stream, meet);
  while (arrived < 3) std::this_thread::yield();  // Nobody asks for this one.
  cudaDeviceSynchronize();
}

TEST_F(CudaHost, AMissingBarrierGivesWrongValues) {
  launch(rotate, data, 100, true);
  EXPECT_EQ(read(stream, 2), (Floats{101, 102}));
  launch(rotate, data, 200, false);
  EXPECT_NE(read(stream, 2), (Floats{201, 202}));
}

TEST_F(CudaHost, AReductionAnswersThreadZeroAndNeedsABarrierBeforeReuse) {
  launch(sum_twice, data, true);
  EXPECT_EQ(read(stream)[0], block_size);
  EXPECT_TRUE(std::isnan(read(stream)[1]));
  launch(sum_twice, data, false);
  EXPECT_NE(read(stream)[0], block_size);
}

TEST_F(CudaHost, ABarrierThatSomeThreadsMissIsFatal) {
  EXPECT_DEATH((launch(leave_early), cudaStreamSynchronize(stream)), "63 of 64 threads");
}

TEST_F(CudaHost, AWritePastTheEndIsFatal) {
  EXPECT_DEATH((launch(fill, data + 1, 1), cudaFree(data)), "wrote outside an allocation");
}

TEST_F(CudaHost, BadLaunchesAndCopiesAreRefused) {
  Floats host(block_size + 1);
  EXPECT_EQ(launch(fill, host.data(), 1), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpyAsync(data, host.data(), 4 * host.size(), cudaMemcpyDefault, stream),
            cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpyAsync(data, host.data(), 4, cudaMemcpyDeviceToHost, stream),
            cudaErrorInvalidValue);
  EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaErrorInvalidResourceHandle);
  cudaSetDevice(1);
  EXPECT_EQ(launch(fill, data, 1), cudaErrorInvalidResourceHandle);
  threads = 1025;
  EXPECT_EQ(launch(fill, data, 1), cudaErrorInvalidConfiguration);
}

TEST_F(CudaHost, MatricesAreColumnMajor) {
  ASSERT_EQ(multiply(CUBLAS_OP_N, 2), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(read(stream, 4), (Floats{1, 2, 8, 10}));
  ASSERT_EQ(multiply(CUBLAS_OP_T, 3), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(read(stream, 4), (Floats{1, 4, 5, 11}));
}

TEST_F(CudaHost, BadMatricesAreRefused) {
  EXPECT_EQ(multiply(CUBLAS_OP_T, 2), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply(CUBLAS_OP_N, block_size / 2), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply(CUBLAS_OP_N, 2, 2, 3), CUBLAS_STATUS_INVALID_VALUE);
  cudaSetDevice(1);
  EXPECT_EQ(multiply(CUBLAS_OP_N, 2), CUBLAS_STATUS_EXECUTION_FAILED);
}

}  // namespace
