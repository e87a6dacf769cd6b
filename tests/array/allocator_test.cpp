#include <cstdlib>

#include <lockstep/array/array.h>
#include <lockstep/array/backend/allocator.h>

#include "support/expect.h"

namespace lockstep::test {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20;
constexpr std::size_t capacity = 1024 * mebibyte;
std::size_t handed_out = 0;

/// A system of limited memory, whose blocks are only tokens.
const detail::SystemMemory pretend_memory{[](std::size_t bytes) -> void* {
                                            if (bytes > capacity - handed_out) return nullptr;
                                            handed_out += bytes;
                                            return std::malloc(1);
                                          },
                                          [](void* block, std::size_t bytes) {
                                            handed_out -= bytes;
                                            std::free(block);
                                          }};

TEST(Allocator, CountsLiveAndPeakBytes) {
  reset_peak_memory();
  const std::size_t before = memory_stats().live_bytes;
  Array view = Array::empty({1024}).slice(0, 0, 1);
  EXPECT_EQ(memory_stats().live_bytes, before + 4096);
  view = {};
  EXPECT_EQ(memory_stats().live_bytes, before);
  EXPECT_EQ(memory_stats().peak_bytes, before + 4096);
  empty_cache();
  EXPECT_EQ(memory_stats().cached_bytes, 0);
}

TEST(Allocator, AsksTheSystemForNothingInSteadyState) {
  const auto step = [] {
    const Array kept = Array::zeros({300, 1000});
    for (const std::int64_t rows : {1, 300, 17}) kept.slice(0, 0, rows).clone();
  };
  step();
  const std::size_t before = memory_stats().system_allocations;
  step();
  EXPECT_EQ(memory_stats().system_allocations, before);
}

TEST(Allocator, BoundsItsCacheWhenSizesKeepChanging) {
  detail::CachingAllocator allocator(pretend_memory);
  for (std::size_t size = 1; size <= 64; ++size) {
    allocator.allocate(size * mebibyte);
    EXPECT_LE(handed_out, 64 * mebibyte + 3 * allocator.stats().peak_bytes);
  }
}

TEST(Allocator, HoldsUnderTwiceItsPeakWhenShapesAreRagged) {
  detail::CachingAllocator allocator(pretend_memory);
  for (std::size_t step = 0; step < 200; ++step) {
    const std::size_t length = 64 + step * 37 % 449;
    std::vector<std::shared_ptr<void>> activations(60);
    for (std::size_t i = 0; i < activations.size(); ++i)
      activations[i] = allocator.allocate(length * 2304 * (1 + i % 3));
  }
  // Blocks serve requests down to half their size, and 1 + 1/2 + 1/4 and so on is below 2.
  EXPECT_LT(handed_out, 2 * allocator.stats().peak_bytes);
}

TEST(Allocator, CountsButNeverCachesWhatIsAllocatedOnce) {
  detail::CachingAllocator allocator(pretend_memory);
  auto bucket = allocator.allocate_once(mebibyte);
  auto shared = allocator.count_as_live(std::make_shared<int>(), 3 * mebibyte);
  EXPECT_EQ(allocator.stats().live_bytes, 4 * mebibyte);
  bucket = shared = nullptr;
  EXPECT_EQ(allocator.stats().live_bytes + allocator.stats().cached_bytes + handed_out, 0);
}

TEST(Allocator, EmptiesItsCacheBeforeItGivesUp) {
  {
    detail::CachingAllocator allocator(pretend_memory);
    allocator.allocate(capacity / 2);
    const auto everything = allocator.allocate(capacity);
    EXPECT_ERROR(allocator.allocate(64), "out of memory", "64 bytes", "1073741824 in use");
    EXPECT_ERROR(allocator.allocate(INT64_MAX), "out of memory");
    EXPECT_EQ(allocator.stats().live_bytes, capacity);
  }
  EXPECT_EQ(handed_out, 0);
}

TEST(Allocator, RefusesAbsurdShapes) {
  EXPECT_ERROR(Array::empty({2, -3}), "[2, -3]", "negative");
  EXPECT_ERROR(Array::empty({1 << 30, 1 << 30, 1 << 30}), "1073741824", "64 bits");
}

}  // namespace
}  // namespace lockstep::test
