#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <lockstep/array/memory.h>
#include <lockstep/base/fork.h>

namespace lockstep::detail {

/// The calls beneath a cache, such as cudaMalloc and cudaFree.
struct SystemMemory {
  std::function<void*(std::size_t bytes)> acquire;  ///< Null when there is none left.
  std::function<void(void* block, std::size_t bytes)> release;
  bool is_plain_heap = false;  ///< Freed blocks are idle at once, so ASan may poison them.
};

/// A caching allocator, which keeps freed blocks for reuse. A training step asks for the same sizes
/// every time, so after the first few it costs no system call and no page fault. Where sizes vary,
/// as with ragged batches, the blocks grow to the largest sizes and serve the smaller ones too. It
/// must outlive its blocks.
class CachingAllocator {
 public:
  explicit CachingAllocator(SystemMemory system) : system_(std::move(system)) {}
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;
  ~CachingAllocator() { empty_cache(); }

  std::shared_ptr<void> allocate(std::size_t bytes);
  /// For a size that will not be asked for again. The block goes back to the system when it is
  /// freed.
  std::shared_ptr<void> allocate_once(std::size_t bytes);
  /// Counts memory from elsewhere as live, for as long as the result keeps `owner` alive.
  std::shared_ptr<void> count_as_live(std::shared_ptr<void> owner, std::size_t bytes);

  MemoryStats stats() const;
  void reset_peak();
  void empty_cache();

 private:
  struct Taken {
    void* block;
    std::size_t capacity;
  };

  Taken take(std::size_t bytes);
  void* take_from_system(std::size_t bytes);
  void release_outgrown_block(std::size_t bytes);
  void add_live(std::size_t bytes);
  void give_back(Taken, std::size_t bytes);
  void release_cached_blocks();

  SystemMemory system_;
  mutable ForkSafeMutex mutex_;
  std::map<std::size_t, std::vector<void*>> cached_by_size_;
  MemoryStats stats_;
};

}  // namespace lockstep::detail
