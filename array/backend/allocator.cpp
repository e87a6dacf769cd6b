#include <algorithm>
#include <bit>

#include <lockstep/array/backend/allocator.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/limits.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace lockstep::detail {
namespace {

constexpr std::size_t smallest_block = 64;
constexpr std::size_t cache_always_allowed = std::size_t{64} << 20;
/// A smaller block only serves requests of its own size class.
constexpr std::size_t smallest_shared_block = 32 << 10;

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
  const Taken taken = take(size);
  if (system_.is_plain_heap) mark_in_use(taken.block, taken.capacity, bytes);
  return {taken.block, [this, taken, size](void* /*block*/) { give_back(taken, size); }};
}

std::shared_ptr<void> CachingAllocator::allocate_once(std::size_t bytes) {
  const std::size_t size = std::max(bytes, smallest_block);
  void* const block = [&] {
    const std::scoped_lock lock(mutex_);
    return take_from_system(size);
  }();
  return count_as_live({block, [this, size](void* freed) { system_.release(freed, size); }}, size);
}

std::shared_ptr<void> CachingAllocator::count_as_live(std::shared_ptr<void> owner,
                                                      std::size_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    add_live(bytes);
  }
  void* const block = owner.get();
  return {block, [this, bytes, kept = std::move(owner)](void* /*block*/) mutable {
            kept.reset();
            const std::scoped_lock lock(mutex_);
            stats_.live_bytes -= bytes;
          }};
}

void CachingAllocator::add_live(std::size_t bytes) {
  stats_.live_bytes += bytes;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.live_bytes);
}

/// The best fit among the cached blocks of up to twice the size.
CachingAllocator::Taken CachingAllocator::take(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const std::size_t largest = bytes < smallest_shared_block ? bytes : 2 * bytes;
  for (auto cached = cached_by_size_.lower_bound(bytes);
       cached != cached_by_size_.end() && cached->first <= largest; ++cached) {
    auto& [capacity, blocks] = *cached;
    if (blocks.empty()) continue;
    const Taken taken{blocks.back(), capacity};
    blocks.pop_back();
    stats_.cached_bytes -= capacity;
    add_live(bytes);
    return taken;
  }
  release_outgrown_block(bytes);
  const Taken taken{take_from_system(bytes), bytes};
  add_live(bytes);
  return taken;
}

/// Gives up a cached block whose requests a new one of `bytes` can serve as well.
void CachingAllocator::release_outgrown_block(std::size_t bytes) {
  const std::size_t smallest = std::max(bytes / 2, smallest_shared_block);
  for (auto cached = cached_by_size_.lower_bound(smallest);
       cached != cached_by_size_.end() && cached->first < bytes; ++cached) {
    auto& [capacity, blocks] = *cached;
    if (blocks.empty()) continue;
    system_.release(blocks.back(), capacity);
    blocks.pop_back();
    stats_.cached_bytes -= capacity;
    return;
  }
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
  fail("Array: out of memory for {} bytes, with {} in use{}", bytes, stats_.live_bytes,
       note_on_address_space());
}

void CachingAllocator::give_back(Taken taken, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  stats_.live_bytes -= bytes;
  stats_.cached_bytes += taken.capacity;
  cached_by_size_[taken.capacity].push_back(taken.block);
  if (system_.is_plain_heap) mark_in_use(taken.block, taken.capacity, 0);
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
