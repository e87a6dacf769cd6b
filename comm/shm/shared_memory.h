#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <lockstep/comm/core/link.h>

namespace lockstep::detail {

/// Zeroed memory that several ranks have mapped, with an equal part for each. Every rank unmaps it
/// when it likes, and the system frees it after the last.
class SharedMemory {
 public:
  /// Throws std::system_error.
  SharedMemory(int descriptor, std::size_t parts, std::size_t part_bytes);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* part(std::size_t index) const { return mapping_.data() + (index * part_bytes_); }
  std::size_t part_bytes() const { return part_bytes_; }

 private:
  std::span<std::byte> mapping_;
  std::size_t part_bytes_;
};

struct Sharing {
  std::shared_ptr<SharedMemory> memory;  ///< Null for a rank that is alone, or that was refused.
  std::vector<bool> refused;             ///< Whether each rank of the link was refused.
};

/// A step of a collective: each rank gets `bytes` of memory that it shares with `local_ranks`,
/// a sorted list that includes itself. Where one of them cannot map it, all are refused.
Sharing share_memory(Link&, std::span<const int> local_ranks, std::size_t bytes,
                     const GroupOptions&);

}  // namespace lockstep::detail
