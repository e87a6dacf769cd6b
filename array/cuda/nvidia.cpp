// Offers the kernels of liblockstep_nvidia.so, which is loaded when one of them is first called.
#include <memory>
#include <mutex>

#include <lockstep/array/backend/self_check.h>
#include <lockstep/array/cuda/nvidia.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/plugin.h>

namespace lockstep::detail::cuda {
namespace {

class LazyKernels {
 public:
  explicit LazyKernels(Queue& queue) : queue_(queue) {}

  /// All are empty if the plugin was not built, or cannot be used.
  const NvidiaKernels& get() {
    std::call_once(loaded_, [this] { load(); });
    return kernels_;
  }

 private:
  void load() {
    try {
      void* entry = load_plugin_symbol("nvidia", "lockstep_nvidia_kernels");
      if (entry != nullptr)
        reinterpret_cast<decltype(&lockstep_nvidia_kernels)>(entry)(queue_, kernels_);
    } catch (const Error& error) {
      warn(std::string("cuDNN and cuBLASLt are not used, and slower kernels take their place: ") +
           error.what());
    }
  }

  Queue& queue_;
  std::once_flag loaded_;
  NvidiaKernels kernels_;
};

}  // namespace

void offer_nvidia(OpKernels& kernels, Queue& queue) {
  if (environment_number("LOCKSTEP_CUDNN") == 0) return;
  const auto lazy = std::make_shared<LazyKernels>(queue);
  const auto offer = [&](auto& kernel, const char* name, auto member) {
    offer_checked(kernel, name, [lazy, member](const auto&... arguments) {
      const auto& version = lazy->get().*member;
      return version ? version(arguments...) : std::nullopt;
    });
  };
  offer(kernels.linear, "cuBLASLt's linear", &NvidiaKernels::linear);
  offer(kernels.convolution, "cuDNN's convolution", &NvidiaKernels::convolution);
  offer(kernels.convolution_backward_input, "cuDNN's gradient of a convolution's input",
        &NvidiaKernels::convolution_backward_input);
  offer(kernels.convolution_backward_weight, "cuDNN's gradient of a convolution's weight",
        &NvidiaKernels::convolution_backward_weight);
  offer(kernels.attention, "cuDNN's attention", &NvidiaKernels::attention);
  offer(kernels.attention_backward, "cuDNN's gradient of attention",
        &NvidiaKernels::attention_backward);
}

}  // namespace lockstep::detail::cuda
