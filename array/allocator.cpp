#include <algorithm>
#include <bit>

#include <lockstep/array/allocator.h>
#include <lockstep/array/fail.h>

namespace lockstep::detail {
namespace {

#if defined(__SANITIZE_ADDRESS__)
constexpr bool caching = false;  // A cache would hide every use after free.
#else
constexpr bool caching = true;
#endif

constexpr std::size_t smallest_block = 64;
constexpr std::size_t cache_always_allowed = std::size_t{64} << 20;

/// Eight sizes to each doubling: at most an eighth is wasted, and near sizes share blocks.
std::size_t block_size(std::size_t bytes) {
  const std::size_t step = std::max(std::bit_floor(bytes) / 8, smallest_block);
  return std::max((bytes + step - 1) / step * step, smallest_block);
}

}  // namespace

std::shared_ptr<void> CachingAllocator::allocate(std::size_t bytes) {
  const std::size_t size = block_size(bytes);
  return {take(size), [this, size](void* block) { give_back(block, size); }};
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
  if (!caching) release_cached_blocks();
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
