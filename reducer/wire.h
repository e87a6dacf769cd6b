#pragma once

#include <string>

namespace lockstep {

/// Gradient compression: how gradients travel between machines. Inside one they are always summed
/// as they are. Whichever is chosen, all ranks get the same bits, and NaN and infinity reach them
/// all. See docs/wire.md.
enum class Wire {
  float32,   ///< As they are.
  bfloat16,  ///< Rounded to 8 significant bits on the way, and summed in float32.
  float16,   ///< The same with 11 bits. They are scaled, so they keep the range of float32.
  powersgd,  ///< Matrices as approximations of low rank, with error feedback.
};

std::string to_string(Wire);

}  // namespace lockstep
