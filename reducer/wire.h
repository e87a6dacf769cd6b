#pragma once

namespace lockstep {

/// How gradients travel between machines. Inside one they are always summed as they are.
enum class Wire { float32, bfloat16, float16, powersgd };

}  // namespace lockstep
