// The library's side of liblockstep_cuda.so. It needs no CUDA to compile.
#pragma once

#include <atomic>

#include <lockstep/array/backend/backend.h>

namespace lockstep::detail::cuda {

/// What the plugin provides.
class Gpus {
 public:
  virtual ~Gpus() = default;
  virtual int count() const = 0;
  /// A GPU is started when it is first asked for.
  virtual Backend& backend(int index) = 0;
};

/// The plugin's one symbol. It throws an Error that says why, if there is no GPU to use.
extern "C" Gpus* lockstep_cuda_gpus();

/// Gives "cuda" the number of this rank's GPU. Refuses a GPU that this build or machine lacks.
Device resolve_gpu(Device);
Backend& gpu_backend(int index);

/// Whether this process has used GPU 0, and so has a CUDA context there. All plugins share it.
std::atomic<bool>& uses_first_gpu();

}  // namespace lockstep::detail::cuda
