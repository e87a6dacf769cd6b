#include <algorithm>
#include <bit>

#include <lockstep/array/backend/allocator.h>
#include <lockstep/base/fail.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace lockstep::detail {
namespace {

constexpr std::size_t smallest_block = 64;
constexpr std::size_t cache_always_allowed = std::size_t{64} << 20;

/// Size classes, eight to each power of two: at most an eighth is wasted, and near sizes share
/// blocks.
std::size_t block_size(std::size_t bytes) {
  const std::size_t step = std::max(std::bit_floor(bytes) / 8, smallest_block);
  return std::max((bytes + step - 1) / step * step, smallest_block);
}

/// To AddressSanitizer, all of a cached or rounded-up block would otherwise look like live memory.
void mark_in_use([[maybe_unused]] void* block, [[maybe_unused]] std::size_t size,
                 [[maybe_unused]] std::size_t used) {
#if defined(__SANITIZE_ADDRESS__)
  ASAN_POISON_MEMORY_REGION(block, size);
  ASAN_UNPOISON_MEMORY_REGION(block, used);
#endif
}

}  // namespace

std::shared_ptr<void> CachingAllocator::allocate(std::size_t bytes) {
  const std::size_t size = block_size(bytes);
  void* taken = take(size);
  if (system_.is_plain_heap) mark_in_use(taken, size, bytes);
  return {taken, [this, size](void* block) { give_back(block, size); }};
}

void* CachingAllocator::take(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  void* block = nullptr;
  if (const auto cached = cached_by_size_.find(bytes);
      cached != cached_by_size_.end() && !cached->second.empty()) {
    block = cached->second.back();
    cached->second.pop_back();
    stats_.cached_bytes -= bytes;
  } else {
    block = take_from_system(bytes);
  }
  stats_.live_bytes += bytes;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.live_bytes);
  return block;
}

void* CachingAllocator::take_from_system(std::size_t bytes) {
  // Sizes that keep changing would otherwise fill the cache with blocks that nobody asks for again.
  if (stats_.cached_bytes > std::max(2 * stats_.peak_bytes, cache_always_allowed)) {
    release_cached_blocks();
  }
  ++stats_.system_allocations;
  if (void* block = system_.acquire(bytes)) return block;
  release_cached_blocks();
  if (void* block = system_.acquire(bytes)) return block;
  fail("Array: out of memory for {} bytes, with {} in use", bytes, stats_.live_bytes);
}

void CachingAllocator::give_back(void* block, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  stats_.live_bytes -= bytes;
  stats_.cached_bytes += bytes;
  cached_by_size_[bytes].push_back(block);
  if (system_.is_plain_heap) mark_in_use(block, bytes, 0);
}

void CachingAllocator::release_cached_blocks() {
  for (const auto& [bytes, blocks] : cached_by_size_) {
    for (void* block : blocks) system_.release(block, bytes);
  }
  cached_by_size_.clear();
  stats_.cached_bytes = 0;
}

MemoryStats CachingAllocator::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void CachingAllocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes = stats_.live_bytes;
}

void CachingAllocator::empty_cache() {
  const std::scoped_lock lock(mutex_);
  release_cached_blocks();
}

}  // namespace lockstep::detail
