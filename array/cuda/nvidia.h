// The interface of liblockstep_nvidia.so, which holds the op kernels that call cuDNN and cuBLASLt.
#pragma once

#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {

/// Versions for one GPU. Each declines what its library does not support.
struct NvidiaKernels {
  decltype(OpKernels::linear)::Version linear;
  decltype(OpKernels::convolution)::Version convolution;
  decltype(OpKernels::convolution_backward_input)::Version convolution_backward_input;
  decltype(OpKernels::convolution_backward_weight)::Version convolution_backward_weight;
  decltype(OpKernels::attention)::Version attention;
  decltype(OpKernels::attention_backward)::Version attention_backward;
};

/// The plugin's one symbol.
extern "C" void lockstep_nvidia_kernels(Queue&, NvidiaKernels&);

}  // namespace lockstep::detail::cuda
