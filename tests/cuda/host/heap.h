#pragma once

#include <cstddef>

namespace cuda_host {

/// Whose memory some bytes are.
struct Place {
  enum class Kind { pageable, pinned, device, freed, out_of_bounds };

  bool is_valid() const { return kind != Kind::freed && kind != Kind::out_of_bounds; }
  bool is_on(int gpu) const { return kind == Kind::device && device == gpu; }

  Kind kind;
  int device = -1;
};

/// The caller holds lock_devices().
Place locate(const void* data, std::size_t bytes);

}  // namespace cuda_host
