#pragma once

namespace lockstep {

/// The GPUs that this process can use: none without a driver, or in a build without CUDA.
int cuda_device_count();

/// Whether a GPU may round the float32 operands of products and convolutions to TF32, which keeps
/// 10 bits of the mantissa and runs on tensor cores. It is off at first, and holds for all threads.
void set_tf32_allowed(bool);
bool tf32_allowed();

}  // namespace lockstep
