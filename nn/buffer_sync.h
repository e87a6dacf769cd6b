#pragma once

namespace lockstep::nn {

/// How the ranks agree on a buffer that a step has changed. A rank with no samples in the step has
/// no say in the first three.
enum class BufferSync {
  mean,       ///< For running statistics. It needs floating-point values.
  min,        ///< Element by element.
  max,        ///< Element by element.
  rank_zero,  ///< Every rank takes the values of rank 0, as a queue or a codebook may need.
};

}  // namespace lockstep::nn
