// Loads the CUDA plugin when a GPU is first asked for.
#include <string>

#include <lockstep/array/backend/gpu_loader.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/gpu.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/plugin.h>

namespace lockstep {
namespace detail::cuda {
namespace {

std::atomic<bool> tf32_switch = false;

Gpus& load_gpus() {
  void* entry = load_plugin_symbol("cuda", "lockstep_cuda_gpus");
  if (entry == nullptr) {
    fail("this Lockstep was built without CUDA, or its liblockstep_cuda.so is missing");
  }
  return *reinterpret_cast<decltype(&lockstep_cuda_gpus)>(entry)();
}

Gpus& loaded_gpus() {
  static Gpus& gpus = load_gpus();
  return gpus;
}

int gpu_count_for(Device wanted) {
  try {
    return loaded_gpus().count();
  } catch (const Error& reason) {
    fail("Device: cannot use '{}': {}", wanted, reason.what());
  }
}

}  // namespace

Device resolve_gpu(Device device) {
  const int count = gpu_count_for(device);
  if (device.index() >= count) {
    fail("Device: there is no '{}'; the last is cuda:{}", device, count - 1);
  }
  if (device.index() >= 0) return device;
  static const Device of_this_rank = "cuda:" + std::to_string(launcher_local_rank() % count);
  return of_this_rank;
}

Backend& gpu_backend(int index) { return loaded_gpus().backend(index); }

std::atomic<bool>& uses_first_gpu() {
  static std::atomic<bool> used = false;
  return used;
}

}  // namespace detail::cuda

int cuda_device_count() {
  try {
    return detail::cuda::loaded_gpus().count();
  } catch (const Error&) {
    return 0;
  }
}

void set_tf32_allowed(bool allowed) { detail::cuda::tf32_switch = allowed; }
bool tf32_allowed() { return detail::cuda::tf32_switch; }

}  // namespace lockstep
