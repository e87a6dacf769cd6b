#pragma once

#include <cstddef>

namespace lockstep {

/// What the last backward did.
struct StepStats {
  std::size_t buckets = 0;
  std::size_t sent_during_backward = 0;  ///< Buckets launched before the engine had finished.
  std::size_t collectives = 0;           ///< Those that carried gradients.
  std::size_t bucket_bytes = 0;          ///< The memory of all the buckets.
  std::size_t exchanges = 0;             ///< Collectives of any kind.
};

}  // namespace lockstep
