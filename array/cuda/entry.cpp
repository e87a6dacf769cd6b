// Where the library enters liblockstep_cuda.so.
#include <mutex>
#include <optional>
#include <vector>

#include <lockstep/array/backend/gpu_loader.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/cuda/backend.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail::cuda {
namespace {

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail("this machine has no NVIDIA driver, or one too old for the CUDA that Lockstep uses");
  }
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    fail("the NVIDIA driver finds no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  check(status, "the NVIDIA driver does not start");
  return count;
}

class VisibleGpus final : public Gpus {
 public:
  int count() const override { return count_; }

  Backend& backend(int index) override {
    // Not std::call_once: starting can fail, and that may hang the next caller after a throw.
    const std::scoped_lock lock(mutex_);
    std::optional<CudaBackend>& backend = backends_.at(index);
    return backend ? *backend : backend.emplace(index, count_);
  }

 private:
  int count_ = count_gpus();
  std::mutex mutex_;
  std::vector<std::optional<CudaBackend>> backends_ =
      std::vector<std::optional<CudaBackend>>(count_);
};

}  // namespace

[[gnu::visibility("default")]] Gpus* lockstep_cuda_gpus() {
  // Arrays may outlive main(), and the driver takes everything back when the process ends.
  static Immortal<VisibleGpus> gpus;
  return &gpus.value;
}

}  // namespace lockstep::detail::cuda
