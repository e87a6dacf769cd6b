#pragma once

#include <cstdint>

namespace lockstep::detail::cpu {

/// Is told of each block of elements that an optimizer's kernel updates, and so can copy their old
/// and new values while they are in the L1 cache.
///
/// The kernel's threads call it. One thread takes each piece of `grain_elements`, block by block.
class UpdateObserver {
 public:
  static constexpr std::int64_t block_elements = 256;

  /// The observer of the kernels that this thread launches, or null.
  static thread_local UpdateObserver* current;

  virtual void before_update(std::int64_t begin, std::int64_t end) = 0;
  virtual void after_update(std::int64_t begin, std::int64_t end) = 0;

 protected:
  ~UpdateObserver() = default;
};

}  // namespace lockstep::detail::cpu
